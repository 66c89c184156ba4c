"""Each native CPU kernel's speed, beside torch's fp32 matmul rate and its own torch twin in the same run.

python benchmarks/cpu_kernels.py [--only TEXT] [--no-twin]
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mixpass.kernels import reference
from mixpass.kernels.cpu import backend, build
from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, CacheLayout

WEIGHT_BYTES = 128 << 20  # more than a CPU's cache, so that weights come from memory as they do in a model
PAGE_SIZE = 16


@dataclass(frozen=True)
class Case:
    kernel: str
    calls: list[tuple[Any, ...]]  # the arguments of successive calls
    flops: int = 0
    bytes_read: int = 0


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16)


def ints(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32)


@functools.cache
def weight_pool() -> torch.Tensor:
    return random(1 << 20).repeat(WEIGHT_BYTES >> 21)


def weights(*shape: int) -> list[torch.Tensor]:
    size, pool = torch.Size(shape).numel(), weight_pool()
    return list(pool[: len(pool) // size * size].view(-1, *shape))


def linear(rows: int, inputs: int, outputs: int) -> Case:
    x, size = random(rows, inputs), inputs * outputs
    return Case("linear", [(x, weight, None) for weight in weights(outputs, inputs)], 2 * rows * size, 2 * size)


def head_linear(rows: int, heads: int, inputs: int, outputs: int, transposed: bool) -> Case:
    x, size = random(rows, heads, inputs), heads * inputs * outputs
    stacks = [w.mT for w in weights(heads, inputs, outputs)] if transposed else weights(heads, outputs, inputs)
    return Case("head_linear", [(x, weight) for weight in stacks], 2 * rows * size, 2 * size)


def routed_linear(rows: int, count: int, inputs: int, outputs: int) -> Case:
    x, experts, size = random(rows, inputs), torch.arange(rows) % count, inputs * outputs
    calls = [(x, weight, experts) for weight in weights(count, outputs, inputs)]
    return Case("routed_linear", calls, 2 * rows * size, 2 * min(rows, count) * size)


def cache_kernel(kernel: str, tokens: int) -> Case:
    layout, slots = CacheLayout(512, 64, FP8), ints(range(tokens))
    write = layout.allocate(tokens, "cpu"), layout, random(tokens, layout.rank), random(tokens, layout.rope), slots
    reference.write_cache(*write)
    return Case(kernel, [write if kernel == "write_cache" else (write[0], layout, slots)])


def decode(requests: int, length: int, heads: int, rank: int, rope: int) -> Case:
    layout, tokens = CacheLayout(rank, rope, FP8), requests * length
    cache = layout.allocate(tokens, "cpu")
    backend.write_cache(cache, layout, random(tokens, rank), random(tokens, rope), ints(range(tokens)))
    keys = PagedKeys(cache, layout, torch.randperm(tokens // PAGE_SIZE).int().view(requests, -1), PAGE_SIZE)
    rows = Rows(ints(range(requests + 1)), ints([length] * requests), 1, length)
    call = random(requests, heads, rank), random(requests, heads, rope), keys, rows, rank**-0.5
    return Case("decode", [call], 2 * tokens * heads * (2 * rank + rope), cache.numel())


def prefill(length: int, heads: int, width: int, rope: int, value: int | None) -> Case:
    """One whole prompt; absorbed if there is no `value`. Masked scores do not count as flops."""
    values = random(length, heads, value) if value else None
    keys = WorkspaceKeys(random(length, heads if value else 1, width), random(length, rope), values, ints([0]))
    rows = Rows(ints([0, length]), ints([length]), length, length)
    call = random(length, heads, width), random(length, heads, rope), keys, rows, width**-0.5
    return Case("prefill", [call], length * (length + 1) * heads * (width + rope + (value or width)))


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    case = functools.partial
    for (inputs, outputs), rows in itertools.product([(576, 1536), (2048, 2816)], [1, 4, 8, 16, 64, 512]):
        yield f"linear {inputs} to {outputs}, {rows} rows", case(linear, rows, inputs, outputs)
    for rows in 1, 16:
        yield f"head_linear 16 x 128 to 512, {rows} rows", case(head_linear, rows, 16, 128, 512, transposed=True)
        yield f"head_linear 16 x 512 to 128, {rows} rows", case(head_linear, rows, 16, 512, 128, transposed=False)
    for rows in 6, 512:
        yield f"routed_linear 16 x 2048 to 1408, {rows} rows", case(routed_linear, rows, 16, 2048, 1408)
    for kernel in "write_cache", "read_cache":
        yield f"{kernel} 1024 tokens", case(cache_kernel, kernel, 1024)
    yield "decode 16 heads, 1 x 4096", case(decode, 1, 4096, 16, 512, 64)
    yield "decode 16 heads, 8 x 1024", case(decode, 8, 1024, 16, 512, 64)
    yield "decode 128 heads, 1 x 4096", case(decode, 1, 4096, 128, 512, 64)
    yield "decode 9 heads, 16 x 208", case(decode, 16, 208, 9, 256, 128)
    yield "prefill expanded, 16 heads, 1024", case(prefill, 1024, 16, 128, 64, 128)
    yield "prefill expanded, 9 heads, 256", case(prefill, 256, 9, 32, 128, 64)
    yield "prefill absorbed, 16 heads, 256", case(prefill, 256, 16, 512, 64, None)


def least_seconds(kernel: Callable[..., Any], calls: list[tuple[Any, ...]], budget: float = 0.2) -> float:
    """The fastest of at least three calls, which other programs disturb the least."""
    times: list[float] = []
    arguments, end = itertools.cycle(calls), time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        kernel(*next(arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def matmul_rate(size: int = 1024) -> float:
    return 2 * size**3 / least_seconds(torch.mm, [(torch.randn(size, size), torch.randn(size, size))], budget=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name contains this")
    parser.add_argument("--no-twin", action="store_true", help="do not time the torch twins, which takes longest")
    options = parser.parse_args()
    build.load()
    peak = matmul_rate()
    print(f"{build.native_instruction_set()}, {torch.get_num_threads()} threads, fp32 matmul {peak / 1e9:.0f} GFLOPS")
    print(f"{'bf16, with an fp8 cache':44}{'ms':>9}{'of matmul':>11}{'GB/s':>7}{'over twin':>11}")
    for name, make in cases():
        if options.only not in name:
            continue
        case = make()
        seconds = least_seconds(getattr(backend, case.kernel), case.calls)
        share = f"{case.flops / seconds / peak:.0%}" if case.flops else ""
        traffic = f"{case.bytes_read / seconds / 1e9:.1f}" if case.bytes_read else ""
        gain = "" if options.no_twin else f"{least_seconds(getattr(reference, case.kernel), case.calls) / seconds:.1f}x"
        print(f"{name:44}{seconds * 1e3:9.3f}{share:>11}{traffic:>7}{gain:>11}", flush=True)


if __name__ == "__main__":
    main()
