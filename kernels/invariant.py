"""The reference backend's batch-invariant form, which runs one row at a time, and what the other two share with it.

In such a form all attention goes through `decode`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixpass.kernels import reference
from mixpass.kernels.interface import PagedKeys, Rows
from mixpass.kernels.weights import Weight

write_cache, dequantize = reference.write_cache, reference.dequantize


@contextmanager
def one_thread() -> Iterator[None]:
    """torch's matmuls on a CPU cut their sums by the number of threads."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)


def _as_requests(keys: PagedKeys, rows: Rows, count: int) -> tuple[PagedKeys, Rows]:
    """The same attention with each of the `count` rows as a request of its own."""
    numbers = torch.arange(count + 1, dtype=torch.int32, device=rows.lengths.device)
    owners = torch.bucketize(numbers[:-1], rows.query_starts[1:], right=True)
    lengths = (rows.lengths[owners] - rows.query_starts[1:][owners] + numbers[1:]).clamp(min=0)
    apart = replace(rows, query_starts=numbers, lengths=lengths, max_queries=1)
    return replace(keys, page_table=keys.page_table[owners]), apart


def windows_apart(keys: PagedKeys, rows: Rows, count: int) -> tuple[PagedKeys, Rows]:
    """A kernel's tiles of keys start at the first key of a tile of rows. Under a window, that must be a row's own."""
    return _as_requests(keys, rows, count) if rows.window and rows.max_queries > 1 else (keys, rows)


def _by_row(count: int, run: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
    with one_thread():
        results = [run(slice(row, row + 1)) for row in range(count)]
    return list(map(torch.cat, zip(*results, strict=True)))


def _alone(x: Tensor, row: slice) -> Tensor:
    """A copy, since a BLAS kernel may go by its operands' alignment and strides."""
    return x[row].clone(memory_format=torch.contiguous_format)


def decode(query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, *scoring: float) -> list[Tensor]:
    keys, rows = _as_requests(keys, rows, len(query))

    def run(row: slice) -> Sequence[Tensor]:
        own = replace(rows, lengths=rows.lengths[row], indices=None if rows.indices is None else rows.indices[row])
        return reference.decode(
            query[row], query_rope[row], replace(keys, page_table=keys.page_table[row]), own, *scoring
        )

    return _by_row(len(query), run)


def index_scores(
    query: Tensor, weights: Tensor, keys: PagedKeys, requests: Tensor, counts: Tensor, width: int
) -> Tensor:
    def run(row: slice) -> list[Tensor]:
        return [reference.index_scores(query[row], weights[row], keys, requests[row], counts[row], width)]

    return _by_row(len(query), run)[0]


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return _by_row(len(x), lambda row: reference.linears(_alone(x, row), weights, biases))


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    return _by_row(len(x), lambda row: [reference.head_linear(_alone(x, row), weight)])[0]


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    return _by_row(len(x), lambda row: [reference.routed_linear(x[row], weight, experts[row])])[0]


def fused_experts(x: Tensor, ids: Tensor, routing: Tensor, *block: Any) -> Tensor:
    return _by_row(len(x), lambda row: [reference.fused_experts(x[row], ids[row], routing[row], *block)])[0]
