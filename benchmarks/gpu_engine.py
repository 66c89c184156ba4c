"""The stages of `gpu.py` that time whole requests, on DeepSeek-V2-Lite's layers with random weights."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from gpu_report import Report, verdict
from torch import Tensor

import mixpass
from mixpass import bench

TARGET = 10  # times transformers' tokens a second
CACHE_TOKENS = 1_250_000  # holds every load here, and leaves the GPU to the tests during a rehearsal
LITE = {"vocab_size": 102400, "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408}
LITE |= {"num_hidden_layers": 8, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
LITE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"moe_intermediate_size": 16, "n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16}


class Load(NamedTuple):
    at_once: int
    prompt: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.at_once} requests at once, each of {self.prompt:,} tokens in and {self.new_tokens} out"

    def figures(self, seconds: float) -> tuple[str, str]:
        return f"{seconds:.2f}", f"{self.at_once * self.new_tokens / seconds:,.0f}"


def _model(report: Report, tiny: bool) -> Any:
    torch.manual_seed(0)
    shape = {"q_lora_rank": None, "first_k_dense_replace": 0 if tiny else 1}
    config = hf.DeepseekV2Config(**(TINY if tiny else LITE), **shape, max_position_embeddings=32768, eos_token_id=None)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    report.say(f"Layers: {config.num_hidden_layers}, with {model.num_parameters() / 1e9:.1f}B parameters in bf16.")
    return model


def _compile(model: Any, tiny: bool, **options: Any) -> Any:
    options |= {"backend": "triton", "enable_prefix_caching": False, "max_cache_tokens": 1024 if tiny else CACHE_TOKENS}
    quick = (
        {"compiler": "eager", "kv_cache_dtype": "auto", "batch_max_tokens": 5, "max_running_requests": 4}
        if tiny
        else {}
    )
    return mixpass.compile(model, **quick, **options)


def _greedy(new_tokens: int, **settings: Any) -> Any:
    return hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0, **settings)


def _batch(report: Report, tiny: bool) -> tuple[Any, Load, Tensor]:
    model, load = _model(report, tiny), Load(2, 4, 2) if tiny else Load(32, 8192, 512)
    report.say(f"{load}. Each loop is warm, and its time includes the prompts.\n")
    report.table("loop", "seconds", "new tokens/s", "against generate", "target on an H100")
    return model, load, torch.randint(3, model.config.vocab_size, (load.at_once, load.prompt), device=model.device)


def _timed(load: Load, generate: Callable[[int], list[list[int]]], warm_up: int = 3) -> float:
    generate(min(warm_up, load.new_tokens))
    start = time.perf_counter()
    tokens = generate(load.new_tokens)
    taken = time.perf_counter() - start
    if list(map(len, tokens)) != [load.new_tokens] * load.at_once:
        raise RuntimeError(f"it made {sum(map(len, tokens))} tokens")
    return taken


def against_transformers(report: Report, tiny: bool) -> None:
    model, load, prompts = _batch(report, tiny)

    def loop(owner: Any, **settings: Any) -> Callable[[int], list[list[int]]]:
        return lambda new: owner.generate(prompts, _greedy(new, **settings))[:, load.prompt :].tolist()

    theirs = math.nan
    with report.attempt("transformers' generate"):
        theirs = _timed(load, loop(model, prefill_chunk_size=load.prompt // 4))  # whole prompts would not fit in 80 GB
        report.row("transformers' generate", *load.figures(theirs))
    gc.collect()
    torch.cuda.empty_cache()
    with report.attempt("mixpass"):
        # Only a whole run meets every size of decode step. Those that had no graph are captured as it ends.
        ours = _timed(load, loop(_compile(model, tiny)), warm_up=load.new_tokens)
        report.row("mixpass", *load.figures(ours), f"{theirs / ours:.1f}x", verdict(theirs / ours, TARGET, "x"))


def _step_seconds(engine: Any, decodes: int, context: int, prompt: int, steps: int) -> float:
    """The median time of a step with so many decodes, and with a new prompt in each if `prompt` is not 0."""
    # Random prompts, so that the requests choose different experts.
    prompts = torch.randint(3, engine.vocab_size, (decodes + steps, max(context, prompt))).tolist()
    requests = [engine.submit(prompts.pop()[:context], _greedy(steps + decodes + 2)) for _ in range(decodes)]
    engine.run_until(lambda: all(request.tokens for request in requests))
    times = []
    for _ in range(steps):
        if prompt:
            engine.submit(prompts.pop()[:prompt], _greedy(1))
        start = time.perf_counter()
        step = engine.step()  # It waits for its tokens.
        times.append(time.perf_counter() - start)
        if (step.decode_tokens, step.prefill_tokens) != (decodes, prompt):
            raise RuntimeError(f"a step had {step.decode_tokens} decodes and {step.prefill_tokens} prompt tokens")
    for request in requests:
        request.cancel()
    return statistics.median(times)


def graphs(report: Report, tiny: bool) -> None:
    """`cuda_graphs=True` raises if the warm-up's replays fail, where the default would run without them."""
    model, context, steps = _model(report, tiny), *((2, 1) if tiny else (1024, 30))
    loads = [(1, 0), (1, 2)] if tiny else [(1, 0), (32, 0), (128, 0), (32, 96), (32, 480), (32, 740)]
    report.say(f"Each decode has {context:,} tokens of context or a few more. The median of {steps} steps.\n")
    off = _compile(model, tiny, cuda_graphs=False).engine
    on = _compile(model, tiny, cuda_graphs=True).engine if model.device.type == "cuda" else off
    report.table("decodes", "prompt tokens", "ms with graphs", "ms without", "times as fast")
    for decodes, prompt in loads:
        with report.attempt(f"{decodes} decodes and {prompt} prompt tokens"):
            ours, plain = (_step_seconds(engine, decodes, context, prompt, steps) for engine in (on, off))
            report.row(decodes, prompt, f"{ours * 1e3:.2f}", f"{plain * 1e3:.2f}", f"{plain / ours:.2f}")


def generate_batch(report: Report, tiny: bool) -> None:
    """Times transformers' continuous batching on the same load. Some releases cannot run this attention in it."""
    model, load, prompts = _batch(report, tiny)

    def generate(new: int) -> list[list[int]]:
        paging = hf.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16) if tiny else None
        results = model.generate_batch(prompts.tolist(), _greedy(new), paging, progress_bar=False, warmup=not tiny)
        if errors := [result.error for result in results.values() if result.error]:
            raise RuntimeError(errors[0])
        return [result.generated_tokens for result in results.values()]

    with report.attempt("transformers' generate_batch", peer=True):
        report.row("transformers' generate_batch", *load.figures(_timed(load, generate)))


def split(report: Report, tiny: bool) -> None:
    model, load = _model(report, tiny), Load(2, 3, 3) if tiny else Load(128, 8192, 160)
    report.say(f"{load}, in a steady state of mixed steps.\n")
    engines = {
        name: _compile(model, tiny, split_decode_attn=on).engine
        for name, on in {"split on": True, "split off": False}.items()
    }
    workload = bench.synthetic(load.at_once * 3 // 2 + 1, load.prompt, load.new_tokens, concurrency=load.at_once)
    report.say(bench.table(bench.compare(engines, workload, steady=True)))
