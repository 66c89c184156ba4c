"""Absorbed attention on the paged cache in place, with each row's keys split among programs."""

import triton
import triton.language as tl
from torch import Tensor, float32

from mixpass.kernels.gpu.attention import ROW_ARGUMENTS, attend, find_work, grouping, operand_dtype, plan
from mixpass.kernels.gpu.launch import Strided, gpu_of, launch, strided
from mixpass.kernels.gpu.merge import merge
from mixpass.kernels.gpu.read_cache import load_tokens
from mixpass.kernels.gpu.settings import AttentionShape, LaunchSettings, for_attention, kv_splits
from mixpass.kernels.gpu.slots import cache_stride, find_slots
from mixpass.kernels.gpu.tiles import store_rows
from mixpass.kernels.interface import PagedKeys, Rows


@triton.jit
def _locate(source: tl.tuple, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    _, _, pages, page_size = source
    return find_slots(pages, page_size, positions, present)


@triton.jit
def _fetch(source: tl.tuple, slots: tl.tensor, present: tl.tensor, shape: tl.constexpr, tile: tl.constexpr) -> tl.tuple:
    cache, stride, _, _ = source
    layout: tl.constexpr = shape.layout
    latent, rope = load_tokens(cache, stride, slots, present, layout, tile.rows < 64, tl.program_id(2))
    return latent, rope, latent


@triton.jit(do_not_specialize=[*ROW_ARGUMENTS, "page_table", "table_stride", "least_share"])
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
    least_share: tl.tensor,
    scale: tl.tensor,
    stride: tl.constexpr,
    page_size: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Writes lse [T, H, splits], and out [T, H, rank] if there is one split, else parts [T, H, splits, rank]."""
    work = find_work(query_starts, lengths, reach, tiles, least_share, shape, tile)
    source = (cache, stride, page_table + work.owner.to(tl.int64) * table_stride, page_size)
    result, result_lse = attend(query, query_rope, scale, work, indices, source, _locate, _fetch, shape, tile)
    splits = tl.num_programs(1)
    rows = work.outputs.to(tl.int64) * splits + tl.program_id(1)
    tl.store(lse + rows, result_lse, work.valid)
    if splits == 1:
        store_rows(out + rows * shape.value_width, work.valid, shape.value_width, result)
    elif work.first < work.end:
        store_rows(parts + rows * shape.value_width, work.valid, shape.value_width, result)


def decode_shape(query: Tensor, keys: PagedKeys, rows: Rows, softcap: float = 0.0) -> AttentionShape:
    layout, sparse = keys.layout, rows.indices is not None
    group, lists = grouping(query, layout.latents, rows)
    widths = layout.rank if query.shape[2] or not layout.rope else 0, layout.rope, layout.rank
    dtypes = layout.dtype, operand_dtype(query.dtype, layout.workspace_dtype)
    return AttentionShape(group, *widths, False, sparse, *dtypes, layout, layout.latents, lists, float(softcap))


def decode(
    query: Tensor,
    query_rope: Tensor,
    keys: PagedKeys,
    rows: Rows,
    scale: float,
    softcap: float = 0.0,
    tile: LaunchSettings | None = None,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), layout, gpu = query.shape, keys.layout, gpu_of(query.device)
    rank, shape = layout.rank, decode_shape(query, keys, rows, softcap)
    tile = tile or for_attention(gpu, shape)
    programs, most_keys, row_arguments = plan(rows, shape, tile)
    splits = 1 if invariant else kv_splits(gpu, programs * layout.latents, most_keys, tile.resident)
    out = query.new_empty(tokens, heads, rank)
    merged = splits > 1 or not tokens  # a call on no rows is for compiling
    parts = query.new_empty((tokens, heads, splits, rank) if merged else 1, dtype=float32)
    lse = query.new_empty(tokens, heads, splits, dtype=float32)
    queries = strided(query, tokens, heads, shape.key_width), strided(query_rope, tokens, heads, layout.rope)
    pages = keys.cache, keys.page_table.contiguous(), keys.page_table.shape[1]
    constants = cache_stride(keys.cache, layout), keys.page_size, shape
    # Short requests are split less. Half, since a CUDA graph's bound may be twice the longest length.
    least_share = most_keys // splits // 2
    arguments = parts, lse, *queries, *pages, *row_arguments, least_share, float(scale), *constants
    launch(decode_kernel, (programs, splits, layout.latents), tile, out, *arguments)
    return out, merge(out, parts, lse) if merged else lse.squeeze(2)
