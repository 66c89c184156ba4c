"""A released model with grouped-query attention, against transformers: python benchmarks/ordinary.py accuracy speed

`accuracy` compares logits on prose with those of the unmodified model in fp32. `speed` runs the 16 requests of
`generate.py`'s chat workload. transformers gets the faster of bf16 and fp32, and of `generate` and `generate_batch`.
mixpass runs with its defaults, less prefix caching.
"""

import argparse
from typing import Any

import torch
from generate import LOOPS, greedy, machine, mixpass_seconds, transformers_seconds
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Workload, chat_prompts, left_padded

import mixpass
from mixpass.runtime.accuracy import agreement, cached_logits, sample_prose

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def accuracy(name: str, text: list[int]) -> None:
    def show(side: str, logits: torch.Tensor, cache_bytes: Any = "") -> None:
        found, largest = agreement(reference, logits, text), (logits - reference).abs().max()
        print(f"{side:28}{found.kl:10.5f}{found.top1:8.1%}{largest:12.1e}{cache_bytes:>14}", flush=True)

    print(f"{'':28}{'KL':>10}{'top 1':>8}{'max error':>12}{'bytes a token':>14}")
    for dtype, label in (torch.float32, "fp32"), (torch.bfloat16, "bf16"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        if dtype == torch.float32:
            reference = model(torch.tensor([text])).logits[0]
        for cache in "auto", "fp8":
            options = {"kv_cache_dtype": cache, "batch_max_tokens": 200, "max_cache_tokens": 2 * len(text) + 64}
            engine = mixpass.compile(model, compiler="eager", **options).engine
            logits = torch.cat(list(cached_logits(engine, text, decode=False)))
            show(f"{label}, {cache} cache", logits, engine.stats.cache_bytes_per_token)
        del model, engine


def speed(name: str, prompts: list[list[int]], new_tokens: int, rounds: int, loops: list[str]) -> None:
    workload = Workload(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval(), prompts, new_tokens)
    fast = mixpass.compile(workload.model, enable_prefix_caching=False)
    fast.generate(**left_padded([prompts[0][:16]]), generation_config=greedy(2))
    print(f"{machine()}; {sum(map(len, prompts))} tokens in {len(prompts)} prompts, {new_tokens} new tokens each")
    if rounds:
        ours = [mixpass_seconds(fast, workload) for _ in range(rounds)]
        print(f"{'mixpass':32}{'':9}{', '.join(f'{seconds:.1f}' for seconds in ours)} s", flush=True)
        for loop in loops:
            seconds = transformers_seconds(workload, [loop])[loop]
            print(f"transformers {loop:19}{seconds / ours[0]:6.2f}x  {seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["accuracy", "speed"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=512, help="of prose, for the accuracy")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1, help="of mixpass; 0 only compiles")
    parser.add_argument("--loops", nargs="*", choices=LOOPS, default=LOOPS, help="of transformers")
    arguments = parser.parse_args()
    prose = AutoTokenizer.from_pretrained(arguments.model)(sample_prose(), verbose=False).input_ids
    if "accuracy" in arguments.parts:
        accuracy(arguments.model, prose[: arguments.tokens])
    if "speed" in arguments.parts:
        speed(arguments.model, chat_prompts(prose), arguments.new_tokens, arguments.rounds, arguments.loops)


if __name__ == "__main__":
    main()
