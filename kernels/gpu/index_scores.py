"""An indexer's scores. A program dequantises a block of keys once for each run of rows that share a request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu import settings
from mixpass.kernels.gpu.launch import Strided, gpu_of, launch, strided
from mixpass.kernels.gpu.numerics import cast, dot, operand, triton_dtype
from mixpass.kernels.gpu.read_cache import load_tokens
from mixpass.kernels.gpu.slots import cache_stride, find_slots
from mixpass.kernels.gpu.tiles import load_rows, row_starts
from mixpass.kernels.interface import PagedKeys


@triton.jit
def _score(
    keys: tl.tensor,
    query: Strided,
    weights: Strided,
    token: tl.tensor,
    heads: tl.constexpr,
    rank: tl.constexpr,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The keys are the dot's rows, so that most of the sum over heads stays within a thread."""
    total = tl.full((tile.columns,), 0, tl.float32)
    for first in range(0, heads, tile.rows):
        some = first + tl.arange(0, tile.rows)
        queries = cast(load_rows(row_starts(query, token, some), some < heads, rank), triton_dtype(dtype))
        weight = tl.load(row_starts(weights, token, 0) + some, some < heads, other=0.0)
        total += tl.sum(tl.maximum(dot(keys, queries.T), 0.0, tl.PropagateNan.ALL) * weight[None, :], axis=1)
    return total


@triton.jit(do_not_specialize=["page_table", "table_stride", "requests", "counts", "rows", "share", "width"])
def index_scores_kernel(
    scores: tl.tensor,
    query: Strided,
    weights: Strided,
    cache: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    width: tl.tensor,
    heads: tl.constexpr,
    stride: tl.constexpr,
    page_size: tl.constexpr,
    layout: tl.constexpr,
    dtype: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program takes `share` rows and one block of keys."""
    blocks = tl.cdiv(width, tile.columns)
    top, left = tl.program_id(0) // blocks * share, tl.program_id(0) % blocks * tile.columns
    bottom, positions = tl.minimum(top + share, rows), left + tl.arange(0, tile.columns)
    own = top + tl.arange(0, settings.MAX_INDEXER_ROWS)
    own_requests = tl.load(requests + own, own < bottom, other=-1)
    own_counts = tl.load(counts + own, own < bottom, other=0)
    while top < bottom:
        request = tl.load(requests + top)
        end = tl.min(tl.where((own >= top) & (own_requests != request), own, bottom))
        most = tl.max(tl.where((own >= top) & (own < end), own_counts, 0))
        if most > left:
            present = positions < most
            slots = find_slots(page_table + request.to(tl.int64) * table_stride, page_size, positions, present)
            keys = operand(load_tokens(cache, stride, slots, present, layout, True)[0], triton_dtype(dtype))
            for row in range(top, end):
                token = tl.cast(row, tl.int64)
                total = _score(keys, query, weights, token, heads, layout.rank, dtype, tile)
                total = tl.where(positions < tl.load(counts + row), total, -float("inf"))
                tl.store(scores + token * width + positions, total, positions < width)
        else:
            for row in range(top, end):
                tl.store(scores + tl.cast(row, tl.int64) * width + positions, -float("inf"), positions < width)
        top = end


def index_scores(
    query: Tensor, weights: Tensor, keys: PagedKeys, requests: Tensor, counts: Tensor, width: int
) -> Tensor:
    rows, heads, layout, gpu = len(requests), query.shape[1], keys.layout, gpu_of(query.device)
    if counts.shape != requests.shape:
        raise ValueError(f"there are {len(counts)} counts for {rows} rows")
    dtype = query.dtype if query.dtype == layout.workspace_dtype else torch.float32
    tile = settings.for_indexer(gpu, heads, layout.workspace_dtype, dtype)
    blocks = triton.cdiv(width, tile.columns)
    share = settings.indexer_rows(gpu, rows, blocks)
    scores = query.new_empty(rows, width, dtype=torch.float32)
    queries = strided(query, rows, heads, layout.rank), strided(weights, rows, heads)
    pages = keys.cache, keys.page_table.contiguous(), keys.page_table.shape[1]
    constants = heads, cache_stride(keys.cache, layout), keys.page_size, layout, dtype
    arguments = *queries, *pages, requests.contiguous(), counts.contiguous(), rows, share, width, *constants
    launch(index_scores_kernel, (triton.cdiv(rows, share) * blocks,), tile, scores, *arguments)
    return scores
