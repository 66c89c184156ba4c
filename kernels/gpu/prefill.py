"""Attention on the workspace, in the absorbed or the expanded form."""

import triton
import triton.language as tl
from torch import Tensor, float32

from mixpass.kernels.gpu.attention import ROW_ARGUMENTS, attend, find_work, grouping, operand_dtype, plan
from mixpass.kernels.gpu.launch import Strided, gpu_of, launch, strided
from mixpass.kernels.gpu.settings import AttentionShape, LaunchSettings, for_attention
from mixpass.kernels.gpu.tiles import load_rows, row_starts, store_rows
from mixpass.kernels.interface import Rows, WorkspaceKeys


@triton.jit
def _locate(source: tl.tuple, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    return source[0] + positions


@triton.jit
def _fetch(
    source: tl.tuple, places: tl.tensor, present: tl.tensor, shape: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    _, keys, rope, values = source
    head = tl.program_id(2)
    key_tile = load_rows(
        row_starts(keys, places, head), present, shape.key_width if shape.expanded else shape.value_width
    )
    value_tile = load_rows(row_starts(values, places, head), present, shape.value_width) if shape.expanded else key_tile
    rope_starts = row_starts(rope, places, head if shape.latents > 1 else 0)
    return key_tile, load_rows(rope_starts, present, shape.rope_width), value_tile


@triton.jit(do_not_specialize=[*ROW_ARGUMENTS, "starts"])
def prefill_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    query: Strided,
    query_rope: Strided,
    keys: Strided,
    rope: Strided,
    values: Strided,
    starts: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    indices: tl.tensor,
    reach: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    work = find_work(query_starts, lengths, reach, tiles, 0, shape, tile)
    if work.end > 0 or shape.sparse:  # the grid is sized for the longest chunk
        source = (tl.load(starts + work.owner, not shape.sparse), keys, rope, values)
        result, result_lse = attend(query, query_rope, scale, work, indices, source, _locate, _fetch, shape, tile)
        rows = work.outputs.to(tl.int64)
        tl.store(lse + rows, result_lse, work.valid)
        store_rows(out + rows * shape.value_width, work.valid, shape.value_width, result)


def prefill_shape(query: Tensor, keys: WorkspaceKeys, rows: Rows, softcap: float = 0.0) -> AttentionShape:
    """An expanded shape omits the number of heads: long contexts come a few heads at a time, and must not recompile."""
    expanded, sparse = keys.values is not None, rows.indices is not None
    if expanded and sparse:
        raise ValueError("top-k indices need the absorbed form, but the workspace has values for each head")
    (_, latents, key), rope, stored = keys.keys.shape, keys.rope.shape[-1], keys.keys.dtype
    widths = (
        key if expanded or query.shape[2] or not rope else 0,
        rope,
        key if keys.values is None else keys.values.shape[2],
    )
    (group, lists), latents = ((1, 1), 1) if expanded else (grouping(query, latents, rows), latents)
    dtypes = stored, operand_dtype(query.dtype, stored)
    return AttentionShape(group, *widths, expanded, sparse, *dtypes, None, latents, lists, float(softcap))


def prefill(
    query: Tensor,
    query_rope: Tensor,
    keys: WorkspaceKeys,
    rows: Rows,
    scale: float,
    softcap: float = 0.0,
    tile: LaunchSettings | None = None,
) -> tuple[Tensor, Tensor]:
    shape = prefill_shape(query, keys, rows, softcap)
    (tokens, heads, _), (count, _, key), rope, value = query.shape, keys.keys.shape, shape.rope_width, shape.value_width
    tile = tile or for_attention(gpu_of(query.device), shape)
    programs, _, row_arguments = plan(rows, shape, tile)
    out, lse = query.new_empty(tokens, heads, value), query.new_empty(tokens, heads, dtype=float32)
    key_heads = heads // shape.group
    queries = strided(query, tokens, heads, shape.key_width), strided(query_rope, tokens, heads, rope)
    key_view = strided(keys.keys, count, key_heads, key)
    value_view = key_view if keys.values is None else strided(keys.values, count, key_heads, value)
    rope_view = strided(keys.rope, count, *[shape.latents] * (keys.rope.ndim == 3), rope)
    workspace = key_view, rope_view, value_view, keys.starts.contiguous()
    arguments = lse, *queries, *workspace, *row_arguments, float(scale), shape
    launch(prefill_kernel, (programs, 1, key_heads), tile, out, *arguments)
    return out, lse
