"""A soak of `mixpass serve` on a tiny model: python benchmarks/soak.py [--requests 2000] [flags of mixpass serve]

The cache is small enough to force preemption, and a tenth of the clients hang up. The exit status is 1 unless every
other client gets transformers' own answer, no page stays held, memory does not grow, and SIGTERM drains the server.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.request import urlopen

import openai
import psutil
import torch
import transformers as hf
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CLIENTS, LONGEST_ANSWER, CACHE_TOKENS = 32, 40, 512
FLAGS = f"--port 0 --served-model-name tiny --log-level warning --page-size 8 --max-cache-tokens {CACHE_TOKENS}"
FLAGS += " --batch-max-tokens 64 --kv-cache-dtype auto --compiler eager"
CLEAR_LEAD = 1e-3  # an answer is cut before a token whose lead is smaller, since rounding may decide it
MOST_GROWTH = 3e6  # bytes, after the first quarter of the requests


class Case(NamedTuple):
    prompt: list[int]
    new_tokens: int
    text: str


def tiny_model() -> tuple[Any, Any]:
    """A random model with a byte-level tokenizer, so that answers are full of split characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    config = hf.DeepseekV3Config(**sizes, vocab_size=256, num_hidden_layers=2, initializer_range=0.2, eos_token_id=None)
    torch.manual_seed(0)
    return hf.DeepseekV3ForCausalLM(config).eval(), hf.PreTrainedTokenizerFast(tokenizer_object=backend)


def make_cases(model: Any, tokenizer: Any, count: int) -> list[Case]:
    """Distinct prompts with transformers' answers to them. Half of the prompts share a prefix."""
    draw, cases = random.Random(0), list[Case]()
    common = draw.choices(range(256), k=20)
    while len(cases) < count:
        length = draw.randint(4, 40)
        prompts = [common[: length - 3] if row % 2 else [] for row in range(16)]
        prompts = [start + draw.choices(range(256), k=length - len(start)) for start in prompts]
        output = model.generate(
            torch.tensor(prompts), max_new_tokens=LONGEST_ANSWER, output_logits=True, return_dict_in_generate=True
        )
        leads = -torch.stack(output.logits, 1).topk(2).values.diff()[..., 0]
        for prompt, ids, clear in zip(prompts, output.sequences, (leads > CLEAR_LEAD).cumprod(1).sum(1), strict=True):
            if new := min(int(clear), draw.randint(1, LONGEST_ANSWER)):
                cases.append(Case(prompt, new, tokenizer.decode(ids[length : length + new])))
    draw.shuffle(cases)
    return cases[:count]


@contextmanager
def serving(model: Any, tokenizer: Any, flags: Sequence[str]) -> Iterator[tuple[subprocess.Popen[str], str]]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        command = [sys.executable, "-m", "mixpass", "serve", folder, *FLAGS.split(), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (line := server.stdout.readline()):
                    raise SystemExit("the server did not start")
                yield server, line.split()[-1]
            finally:
                server.kill()


async def answered(client: openai.AsyncOpenAI, case: Case, stream: bool) -> bool:
    asked = {"model": "tiny", "prompt": case.prompt, "max_tokens": case.new_tokens, "temperature": 0}
    try:
        reply = await client.completions.create(**asked, stream=stream, stream_options={"include_usage": True})
        chunks = [chunk async for chunk in reply] if stream else [reply]
    except openai.APIError as error:
        print(f"lost: {error!r}", file=sys.stderr)
        return False
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return (text, chunks[-1].usage.completion_tokens) == (case.text, case.new_tokens)


async def hang_up(client: openai.AsyncOpenAI, case: Case, way: int) -> None:
    """Disconnects in one of three ways: mid-stream, at a stream's start, or while waiting for a whole answer."""
    asked = {"model": "tiny", "prompt": case.prompt, "max_tokens": CACHE_TOKENS - len(case.prompt)}
    if way == 2:
        with suppress(openai.APITimeoutError):
            await client.completions.create(**asked, timeout=0.1)
    else:
        async with await client.completions.create(**asked, stream=True) as stream:
            if way == 0:
                await anext(stream)


async def drive(client: openai.AsyncOpenAI, cases: list[Case]) -> list[bool]:
    """Whether each client that stayed got its answer."""
    queue, verdicts = enumerate(cases), []

    async def take_turns() -> None:
        for number, case in queue:
            if number % 10 == 9:
                await hang_up(client, case, number % 3)
            else:
                verdicts.append(await answered(client, case, stream=number % 2 == 0))

    await asyncio.gather(*(take_turns() for _ in range(CLIENTS)))
    return verdicts


def metrics(url: str) -> dict[str, float]:
    """The server's Prometheus samples, keyed by name and label values."""
    with urlopen(url.removesuffix("/v1") + "/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {" ".join([each.name, *each.labels.values()]): each.value for family in families for each in family.samples}


def unfinished(counts: dict[str, float]) -> float:
    return counts["mixpass_running_requests"] + counts["mixpass_waiting_requests"]


async def drains(client: openai.AsyncOpenAI, server: subprocess.Popen[str]) -> bool:
    """Whether a call that is running when the server gets SIGTERM still finishes."""
    asked = {"model": "tiny", "prompt": [1] * (CACHE_TOKENS - 100), "max_tokens": 100, "n": 2}
    stream = await client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    server.terminate()
    return [chunk async for chunk in stream][-1].usage.completion_tokens == 200 and server.wait(60) == 0


async def soak(server: subprocess.Popen[str], url: str, cases: list[Case]) -> dict[str, bool]:
    """Runs the load, and maps each finding to whether it passes."""
    process, warm_up, start = psutil.Process(server.pid), len(cases) // 40 * 10, time.perf_counter()
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as client:
        verdicts = await drive(client, cases[:warm_up])
        before = process.memory_info().rss
        verdicts += await drive(client, cases[warm_up:])
        growth, seconds = process.memory_info().rss - before, time.perf_counter() - start
        deadline = time.monotonic() + 10  # for the server to see the last hang-up
        while unfinished(counts := metrics(url)) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        drained = await drains(client, server)
    cancelled, hang_ups = counts.get("mixpass_finished_requests_total cancelled", 0), len(cases) - len(verdicts)
    preemptions, pages, left = counts["mixpass_preemptions_total"], counts["mixpass_used_pages"], unfinished(counts)
    return {
        f"{sum(verdicts)} of {len(verdicts)} answers equal transformers', in {seconds:.0f} s": all(verdicts),
        # One that hangs up early enough never reaches the engine.
        f"{cancelled:.0f} of {hang_ups} hang-ups cancelled a sequence": hang_ups // 2 <= cancelled <= hang_ups,
        f"{preemptions:.0f} preemptions": preemptions > 0,
        f"{pages:.0f} pages and {left:.0f} sequences left": pages == left == 0,
        f"memory grew by {growth / 1e6:.1f} MB from {before / 1e6:.0f} MB": growth <= MOST_GROWTH,
        "SIGTERM lets a running call finish, and the exit status is 0": drained,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    arguments, flags = parser.parse_known_args(argv)
    warnings.filterwarnings("ignore", "deprecated$")  # the client says so of /v1/completions
    model, tokenizer = tiny_model()
    cases = make_cases(model, tokenizer, arguments.requests)
    with serving(model, tokenizer, flags) as (server, url):
        findings = asyncio.run(soak(server, url, cases))
    for finding, good in findings.items():
        print("ok    " if good else "FAILED", finding)
    return int(not all(findings.values()))


if __name__ == "__main__":
    sys.exit(main())
