"""A model whose experts are on disk: python benchmarks/offloading.py FOLDER

`released.py` writes the checkpoint. Run this twice, since the first run fills the compile caches. It prints the time
from the start of the process to the first token, with no option given. It then caches a quarter of the experts, and
compares a decode step with its floor: a step with all hits, plus the missed bytes at the disk's rate.
"""

import argparse
import gc
import mmap
import os
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import torch

import mixpass

PROMPT_TOKENS, READ_SIZE = 16, 16 << 20


def disk_rate(folder: Path, flags: int) -> float:
    """Bytes a second, in large sequential reads of files that are not in the page cache."""
    buffer, done, start = mmap.mmap(-1, READ_SIZE, flags=mmap.MAP_PRIVATE), 0, time.perf_counter()
    buffer.madvise(mmap.MADV_HUGEPAGE)
    for file in sorted(folder.glob("*.safetensors"))[-2:]:
        with open(os.open(file, os.O_RDONLY | flags), "rb", buffering=0) as opened:
            while (count := opened.readinto(buffer)) == READ_SIZE:
                done += count
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return done / (time.perf_counter() - start)


def decode_steps(engine: Any, prompt: list[int], steps: int, skipped: int) -> list[tuple[float, int]]:
    """Each step's seconds and bytes read. Sampling keeps a random model from repeating a token and its experts."""
    request = engine.submit(prompt, max_new_tokens=1 + skipped + steps, do_sample=True, top_k=0, seed=0)
    measured = []
    while not request.finish_reason:
        before, start = engine.stats.expert_bytes_read, time.perf_counter()
        engine.step()
        measured.append((time.perf_counter() - start, engine.stats.expert_bytes_read - before))
    return measured[-steps:]


def all_hits(engine: Any, token: int) -> float:
    """A short request is repeated, so that its experts are all cached."""
    steps = [decode_steps(engine, [token], 1, 0)[0] for _ in range(8)]
    return statistics.median(seconds for seconds, read in steps if not read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    fast = mixpass.load(arguments.folder)
    loaded, config = time.time(), fast.config
    ids = torch.randint(config.vocab_size, (arguments.turns + 1, PROMPT_TOKENS), generator=torch.manual_seed(0))
    fast.generate(ids[:1], max_new_tokens=1)
    started = psutil.Process().create_time()
    print(
        f"no option: first token after {time.time() - started:.1f} s, of which {loaded - started:.1f} s to load",
        flush=True,
    )
    del fast
    gc.collect()

    layers = config.num_hidden_layers - config.first_k_dense_replace
    total = layers * config.n_routed_experts * 3 * config.hidden_size * config.moe_intermediate_size * 2
    engine = mixpass.load(arguments.folder, offload_experts="disk", max_expert_memory=total // 4).engine
    for prompt in ids[1:].tolist():
        seconds, read = map(statistics.mean, zip(*decode_steps(engine, prompt, 16, 4), strict=True))
        hit = all_hits(engine, prompt[0])
        print(f"1/4 cached: {seconds * 1e3:.0f} ms a step, reading {read / 1e9:.2f} GB; all hits {hit * 1e3:.0f} ms")
        for name, flags in ("direct", os.O_DIRECT), ("ordinary", 0):
            ratio = seconds / (hit + read / (rate := disk_rate(arguments.folder, flags)))
            print(f"  {ratio:.2f} times the floor at the {rate / 1e9:.2f} GB/s of {name} reads", flush=True)


if __name__ == "__main__":
    main()
