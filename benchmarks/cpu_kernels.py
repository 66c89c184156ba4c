"""Each native CPU kernel's speed, beside torch's fp32 matmul rate and its reference implementation in the same run.

python benchmarks/cpu_kernels.py [--only TEXT] [--no-reference]
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mixpass.hf.packed.layout import on_huge_pages
from mixpass.kernels import reference
from mixpass.kernels.cpu import backend, build
from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout, Layout
from mixpass.kernels.weights import INTERLEAVED, Packed, WeightFormat

WEIGHT_BYTES = 512 << 20  # more than a CPU's cache, so that weights come from memory as they do in a model
PAGE_SIZE = 16
V3, V4 = CacheLayout(512, 64, FP8), CompactLayout(512, 64, 64)
FORMATS = {
    "int4": WeightFormat("uint4b8", scale_dtype=torch.bfloat16),
    "fp4": WeightFormat("e2m1", scale_dtype=torch.float8_e8m0fnu),
    "int8": WeightFormat("uint8b128", scale_dtype=torch.bfloat16),
    "fp8": WeightFormat("e4m3", (128, 128)),
}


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
    values = random(1 << 20)
    return (
        on_huge_pages(torch.empty(WEIGHT_BYTES >> 21, 1 << 20, dtype=torch.bfloat16, device="meta"))
        .copy_(values)
        .view(-1)
    )


def weights(*shape: int) -> list[torch.Tensor]:
    size, pool = torch.Size(shape).numel(), weight_pool()
    return list(pool[: len(pool) // size * size].view(-1, *shape))


def linear(rows: int, inputs: int, outputs: int) -> Case:
    x, size = random(rows, inputs), inputs * outputs
    return Case("linears", [(x, [weight], [None]) for weight in weights(outputs, inputs)], 2 * rows * size, 2 * size)


def packed_linear(form: WeightFormat, rows: int, inputs: int, outputs: int) -> Case:
    x, stack = random(rows, inputs), weights(outputs, inputs // form.per_byte // 2)
    scales = torch.ones(len(stack), *form.scale_shape(outputs, inputs)).to(form.scale_dtype)
    layout = torch.uint8 if form.codes == "e4m3" else INTERLEAVED  # as an engine holds them
    packed = (Packed(codes.view(layout), own, form) for codes, own in zip(stack, scales, strict=True))
    calls = [(x, [weight], [None]) for weight in packed]
    return Case("linears", calls, 2 * rows * inputs * outputs, stack[0].nbytes + scales[0].nbytes)


def head_linear(rows: int, heads: int, inputs: int, outputs: int, transposed: bool) -> Case:
    x, size = random(rows, heads, inputs), heads * inputs * outputs
    stacks = [w.mT for w in weights(heads, inputs, outputs)] if transposed else weights(heads, outputs, inputs)
    return Case("head_linear", [(x, weight) for weight in stacks], 2 * rows * size, 2 * size)


def routed_linear(rows: int, count: int, inputs: int, outputs: int) -> Case:
    x, experts, size = random(rows, inputs), torch.arange(rows) % count, inputs * outputs
    calls = [(x, weight, experts) for weight in weights(count, outputs, inputs)]
    return Case("routed_linear", calls, 2 * rows * size, 2 * min(rows, count) * size)


def cache_kernel(kernel: str, tokens: int, layout: Layout) -> Case:
    slots = ints(range(tokens))
    write = layout.allocate(tokens, "cpu"), layout, random(tokens, layout.rank), random(tokens, layout.rope), slots
    backend.write_cache(*write)
    return Case(kernel, [write if kernel == "write_cache" else (write[0], layout, slots)])


def paged_keys(requests: int, length: int, layout: Layout) -> PagedKeys:
    cache = cache_kernel("read_cache", requests * length, layout).calls[0][0]
    return PagedKeys(cache, layout, torch.randperm(requests * length // PAGE_SIZE).int().view(requests, -1), PAGE_SIZE)


def decode(requests: int, length: int, heads: int, layout: Layout, top_k: int = 0) -> Case:
    rank, rope, tokens = layout.rank, layout.rope, requests * (top_k or length)
    indices = torch.randperm(requests * length)[:tokens].int().view(requests, -1) if top_k else None
    rows = Rows(ints(range(requests + 1)), ints([length] * requests), 1, length, indices=indices)
    queries = random(requests, heads, rank), random(requests, heads, rope)
    call = *queries, paged_keys(requests, length, layout), rows, rank**-0.5
    return Case("decode", [call], 2 * tokens * heads * (2 * rank + rope), tokens * layout.bytes_per_token)


def index_scores(rows: int, length: int, heads: int = 64, rank: int = 128) -> Case:
    """The last rows of one request."""
    keys, counts = paged_keys(1, length, CacheLayout(rank, 0, FP8)), ints(range(length - rows + 1, length + 1))
    call = random(rows, heads, rank), torch.randn(rows, heads), keys, ints([0] * rows), counts, length
    return Case("index_scores", [call], 2 * int(counts.sum()) * heads * rank, keys.cache.numel())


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
    for (name, form), rows in itertools.product(FORMATS.items(), [1, 4, 16, 512]):
        yield f"{name} linear 2048 to 5632, {rows} rows", case(packed_linear, form, rows, 2048, 5632)
    for heads, rows in (16, 1), (16, 16), (128, 1):
        yield f"head_linear {heads} x 128 to 512, {rows} rows", case(head_linear, rows, heads, 128, 512, True)
        yield f"head_linear {heads} x 512 to 128, {rows} rows", case(head_linear, rows, heads, 512, 128, False)
    for rows in 6, 512:
        yield f"routed_linear 16 x 2048 to 1408, {rows} rows", case(routed_linear, rows, 16, 2048, 1408)
    for kernel in "write_cache", "read_cache":
        yield f"{kernel} 1024 tokens", case(cache_kernel, kernel, 1024, V3)
        yield f"{kernel} 1024 tokens, compact", case(cache_kernel, kernel, 1024, V4)
    yield "decode 16 heads, 1 x 4096", case(decode, 1, 4096, 16, V3)
    yield "decode 16 heads, 8 x 1024", case(decode, 8, 1024, 16, V3)
    yield "decode 128 heads, 1 x 4096", case(decode, 1, 4096, 128, V3)
    yield "decode 128 heads, top 2048 of 32768", case(decode, 1, 32768, 128, V3, top_k=2048)
    yield "decode 64 heads, 1 x 128, compact", case(decode, 1, 128, 64, V4)
    yield "decode 128 heads, top 1024 of 32768, compact", case(decode, 1, 32768, 128, V4, top_k=1024)
    yield "decode 9 heads, 16 x 208", case(decode, 16, 208, 9, CacheLayout(256, 128, FP8))
    for rows, length in (1, 4096), (1, 131072), (256, 2048):
        yield f"index_scores {rows} rows, {length} keys", case(index_scores, rows, length)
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


def read_share(case: Case, turns: int = 25) -> tuple[float, float]:
    """Median bytes a second of torch's sum, and the kernel's share of that. They take turns, as the rate drifts."""
    kernel, words, rates, shares = getattr(backend, case.kernel), weight_pool().view(torch.float32), [], []
    for _ in range(turns):
        start = time.perf_counter()
        words.sum()
        middle = time.perf_counter()
        for arguments in case.calls:
            kernel(*arguments)
        rates.append(words.nbytes / (middle - start))
        shares.append(case.bytes_read * len(case.calls) / (time.perf_counter() - middle) / rates[-1])
    return statistics.median(rates), statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name contains this")
    parser.add_argument("--no-reference", action="store_true", help="do not time the slow reference kernels")
    options = parser.parse_args()
    build.load()
    peak = matmul_rate()
    print(f"{build.native_instruction_set()}, {torch.get_num_threads()} threads, fp32 matmul {peak / 1e9:.0f} GFLOPS")
    print(f"{'bf16, with an fp8 cache':44}{'ms':>9}{'of matmul':>11}{'GB/s':>7}{'over torch':>11}")
    for name, make in cases():
        if options.only not in name:
            continue
        case = make()
        seconds = least_seconds(getattr(backend, case.kernel), case.calls)
        share = f"{case.flops / seconds / peak:.0%}" if case.flops else ""
        traffic = f"{case.bytes_read / seconds / 1e9:.1f}" if case.bytes_read else ""
        gain = (
            ""
            if options.no_reference
            else f"{least_seconds(getattr(reference, case.kernel), case.calls) / seconds:.1f}x"
        )
        print(f"{name:44}{seconds * 1e3:9.3f}{share:>11}{traffic:>7}{gain:>11}", flush=True)
        if case.kernel == "linears" and len(case.calls[0][0]) == 1:
            rate, share_of_rate = read_share(case)
            print(f"  {share_of_rate:.0%} of the read rate, {rate / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
