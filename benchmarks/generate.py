"""Generation on the CPU, against transformers and llama.cpp: python benchmarks/generate.py [chat] [long] [single]

All sides use the same threads and bf16 weights, and make the same number of tokens. transformers gets the faster of
bf16 and fp32, and of `generate` and `generate_batch`. llama.cpp gets a random model of the same shape, prompts of the
mean length, and runs with flash attention on and off. mixpass runs with its defaults, less prefix caching.
mixpass and llama.cpp take turns, and their best rounds are compared. transformers runs once, and is compared with
mixpass's first round.
"""

import argparse
import copy
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.collect_env import get_cpu_info, run
from transformers import ContinuousBatchingConfig, GenerationConfig
from workloads import WORKLOADS, Workload, left_padded, lite, random_prompts

import mixpass
from mixpass.cli.demo import fastest_dtype

LOOPS = ["generate_batch", "generate"]
PEERS = ["transformers", "llama.cpp"]


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def greedy(new_tokens: int) -> GenerationConfig:
    return GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)


def transformers_seconds(workload: Workload, loops: Sequence[str] = LOOPS) -> dict[str, float]:
    model, prompts, new_tokens = workload
    model = copy.deepcopy(model).to(fastest_dtype(model.device))
    pages = 2 * sum(len(prompt) + new_tokens + 64 for prompt in prompts) // 64  # unasked, it takes all the memory
    paging = ContinuousBatchingConfig(page_size=64, num_blocks=pages, max_batch_tokens=512)
    model.generate(**left_padded([prompts[0][:16]]), generation_config=greedy(2))
    runs = {
        "generate": lambda: model.generate(**left_padded(prompts), generation_config=greedy(new_tokens)),
        "generate_batch": lambda: model.generate_batch(prompts, greedy(new_tokens), paging, warmup=False),
    }
    return {loop: timed(runs[loop]) for loop in loops}


def mixpass_seconds(fast: Any, workload: Workload) -> float:
    _, prompts, new_tokens = workload
    before = fast.engine.stats.decode_tokens
    seconds = timed(lambda: fast.generate(**left_padded(prompts), generation_config=greedy(new_tokens)))
    assert fast.engine.stats.decode_tokens - before == len(prompts) * (new_tokens - 1)
    return seconds


def mixpass_decode_seconds(fast: Any, workload: Workload) -> float:
    """The seconds of one request's decode steps, counted from its first token."""
    _, (prompt,), new_tokens = workload
    request = fast.engine.submit(prompt, greedy(1 + new_tokens))
    fast.engine.run_until(lambda: request.finish_reason)
    return request.token_times[new_tokens] - request.token_times[0]


def llama_cpp_seconds(workload: Workload, decode_only: bool) -> dict[str, float]:
    import llama_cpp_peer

    model, prompts, new_tokens = workload
    steps = new_tokens if decode_only else new_tokens - 1  # the prefill gives the first token
    runs = llama_cpp_peer.seconds(model.config, len(prompts), sum(map(len, prompts)) // len(prompts), steps)
    return {flash: run.decode if decode_only else sum(run) for flash, run in runs.items()}


def machine() -> str:
    name = next((line for line in get_cpu_info(run).splitlines() if line.startswith("Model name")), get_cpu_info(run))
    return (
        f"{name.split(':')[-1].strip()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    )


def compare(name: str, peers: list[str], rounds: int) -> None:
    decode_only = name == "single"
    workload = Workload(lite(), random_prompts(1, 4096), 128) if decode_only else WORKLOADS[name]()
    fast = mixpass.compile(workload.model, enable_prefix_caching=False)
    fast.generate(**left_padded([workload.prompts[0][:16]]), generation_config=greedy(2))
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        times["mixpass"].append((mixpass_decode_seconds if decode_only else mixpass_seconds)(fast, workload))
        if "llama.cpp" in peers:
            for flash, seconds in llama_cpp_seconds(workload, decode_only).items():
                times[f"llama.cpp, flash attention {flash}"].append(seconds)
    if "transformers" in peers and not decode_only:
        times |= {f"transformers {loop}": [seconds] for loop, seconds in transformers_seconds(workload).items()}
    scale, unit = (1e3 / workload.new_tokens, "ms a token") if decode_only else (1, "s")
    for side, each in times.items():
        figures = ", ".join(f"{seconds * scale:.2f}" for seconds in each)
        ratio = min(each) / min(times["mixpass"][: len(each)])
        print(f"{name:8}{side:32}{ratio:6.2f}x   {figures} {unit}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "single"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "llama.cpp" in arguments.peers and not shutil.which("llama-batched-bench"):
        parser.error("llama-batched-bench is not on PATH: see docs/performance.md, or pass --peers transformers")
    print(machine())
    for name in arguments.workloads:
        compare(name, arguments.peers, arguments.rounds)


if __name__ == "__main__":
    main()
