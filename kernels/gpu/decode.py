"""Absorbed attention on the paged cache in place, with each row's keys split among programs."""

import triton
import triton.language as tl
from torch import Tensor, float32

from mixpass.kernels.gpu.attention import ROW_ARGUMENTS, attend, find_work, operand_dtype, plan
from mixpass.kernels.gpu.launch import Strided, card_of, launch, strided
from mixpass.kernels.gpu.merge import merge
from mixpass.kernels.gpu.read_cache import load_tokens
from mixpass.kernels.gpu.settings import AttentionShape, for_attention, kv_splits
from mixpass.kernels.gpu.tiles import store_rows
from mixpass.kernels.interface import PagedKeys, Rows


@triton.jit
def _locate(source: tl.tuple, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    _, _, pages, page_size = source
    page = (positions.to(tl.uint32) // tl.cast(page_size, tl.uint32)).to(tl.int32)  # unsigned takes fewer instructions
    return (tl.load(pages + page, present, other=0) - page) * page_size + positions


@triton.jit
def _fetch(source: tl.tuple, slots: tl.tensor, present: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    latent, rope = load_tokens(source[0] + slots.to(tl.int64) * source[1], present, layout)
    return latent, rope, latent


@triton.jit(do_not_specialize=[*ROW_ARGUMENTS, "page_table", "table_stride"])
def decode_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    query: Strided,
    query_rope: Strided,
    cache: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    indices: tl.tensor,
    reach: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    slot_stride: tl.constexpr,
    page_size: tl.constexpr,
    layout: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Writes lse [T, H, splits], and out [T, H, rank] if there is one split, else parts [T, H, splits, rank]."""
    work = find_work(query_starts, lengths, reach, tiles, shape, tile)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(tl.maximum(work.end - work.first, 0), splits * tile.step) * tile.step
    first = work.first + split * share
    end = tl.minimum(first + share, work.end)
    source = (cache, slot_stride, page_table + work.owner.to(tl.int64) * table_stride, page_size)
    result, result_lse = attend(
        query,
        query_rope,
        work.heads,
        _locate,
        _fetch,
        source,
        indices,
        reach,
        work,
        first,
        end,
        scale,
        layout,
        shape,
        tile,
    )
    rows = (work.tokens.to(tl.int64) * shape.heads + work.heads) * splits + split
    tl.store(lse + rows, result_lse, work.valid)
    if splits == 1:
        store_rows(out + rows * shape.value_width, work.valid, shape.value_width, result)
    elif first < end:
        store_rows(parts + rows * shape.value_width, work.valid, shape.value_width, result)


def decode(query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, scale: float) -> tuple[Tensor, Tensor]:
    (tokens, heads, rank), layout, card = query.shape, keys.layout, card_of(query.device)
    dtype = operand_dtype(query.dtype, layout.workspace_dtype)
    shape = AttentionShape(heads, rank, layout.rope, rank, False, rows.indices is not None, layout.dtype, dtype)
    tile = for_attention(card, shape, paged=True)
    programs, most_keys, row_arguments = plan(rows, shape, tile)
    splits = kv_splits(card, programs, most_keys)
    out = query.new_empty(tokens, heads, rank)
    parts = query.new_empty((tokens, heads, splits, rank) if splits > 1 else 1, dtype=float32)
    lse = query.new_empty(tokens, heads, splits, dtype=float32)
    tensors = out, parts, lse, strided(query), strided(query_rope), keys.cache, keys.page_table
    constants = keys.cache.stride(0), keys.page_size, layout, shape
    launch(
        decode_kernel,
        (programs, splits),
        tile,
        *tensors,
        keys.page_table.stride(0),
        *row_arguments,
        float(scale),
        *constants,
    )
    return out, merge(out, parts, lse) if splits > 1 else lse.squeeze(2)
