"""`generate` against transformers at its best, on the CPU: python benchmarks/generate.py [chat] [long]

Both sides start from the same bf16 weights and make the same number of tokens. transformers gets the faster of bf16
and fp32, and the faster of `generate` and `generate_batch`. mixpass runs with its defaults, less prefix caching.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from torch.utils.collect_env import get_cpu_info, run
from transformers import ContinuousBatchingConfig, GenerationConfig
from workloads import WORKLOADS, Workload, left_padded

import mixpass
from mixpass.cli.demo import fastest_dtype


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def greedy(new_tokens: int) -> GenerationConfig:
    return GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)


def transformers_seconds(workload: Workload) -> dict[str, float]:
    model, prompts, new_tokens = workload
    model = copy.deepcopy(model).to(fastest_dtype(model.device))
    pages = 2 * sum(len(prompt) + new_tokens + 64 for prompt in prompts) // 64  # unasked, it takes all the memory
    paging = ContinuousBatchingConfig(page_size=64, num_blocks=pages, max_batch_tokens=512)
    model.generate(**left_padded([prompts[0][:16]]), generation_config=greedy(2))
    return {
        "generate": timed(lambda: model.generate(**left_padded(prompts), generation_config=greedy(new_tokens))),
        "generate_batch": timed(lambda: model.generate_batch(prompts, greedy(new_tokens), paging, warmup=False)),
    }


def mixpass_seconds(workload: Workload) -> float:
    model, prompts, new_tokens = workload
    fast = mixpass.compile(model, enable_prefix_caching=False)
    fast.generate(**left_padded([prompts[0][:16]]), generation_config=greedy(2))
    before = fast.engine.stats.decode_tokens
    seconds = timed(lambda: fast.generate(**left_padded(prompts), generation_config=greedy(new_tokens)))
    assert fast.engine.stats.decode_tokens - before == len(prompts) * (new_tokens - 1)
    return seconds


def machine() -> str:
    name = next((line for line in get_cpu_info(run).splitlines() if line.startswith("Model name")), get_cpu_info(run))
    return (
        f"{name.split(':')[-1].strip()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    names = parser.parse_args().workloads
    print(machine())
    for name in names:
        workload = WORKLOADS[name]()
        ours, theirs = mixpass_seconds(workload), transformers_seconds(workload)
        peers = ", ".join(f"{loop} {seconds:.1f} s" for loop, seconds in theirs.items())
        print(f"{name}: mixpass {ours:.1f} s; transformers {peers}; {min(theirs.values()) / ours:.1f}x", flush=True)


if __name__ == "__main__":
    main()
