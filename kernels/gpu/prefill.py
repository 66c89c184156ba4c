"""Attention on the workspace, in the absorbed or the expanded form."""

import triton
import triton.language as tl
from torch import Tensor, float32

from mixpass.kernels.gpu.attention import ROW_ARGUMENTS, attend, find_work, operand_dtype, plan
from mixpass.kernels.gpu.launch import Strided, card_of, launch, strided
from mixpass.kernels.gpu.settings import AttentionShape, for_attention
from mixpass.kernels.gpu.tiles import load_rows, row_starts, store_rows
from mixpass.kernels.interface import Rows, WorkspaceKeys


@triton.jit
def _locate(source: tl.tuple, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    return source[0] + positions


@triton.jit
def _fetch(source: tl.tuple, places: tl.tensor, present: tl.tensor, shape: tl.constexpr) -> tl.tuple:
    _, keys, rope, values = source
    head = tl.program_id(2)
    key_tile = load_rows(row_starts(keys, places, head), present, shape.key_width)
    value_tile = load_rows(row_starts(values, places, head), present, shape.value_width) if shape.expanded else key_tile
    return key_tile, load_rows(row_starts(rope, places, 0), present, shape.rope_width), value_tile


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
    work = find_work(query_starts, lengths, reach, tiles, shape, tile)
    if work.end > 0 or shape.sparse:  # the grid is sized for the longest chunk
        source = (tl.load(starts + work.owner, not shape.sparse), keys, rope, values)
        result, result_lse = attend(query, query_rope, scale, work, indices, source, _locate, _fetch, shape, tile)
        rows = work.outputs.to(tl.int64)
        tl.store(lse + rows, result_lse, work.valid)
        store_rows(out + rows * shape.value_width, work.valid, shape.value_width, result)


def prefill(query: Tensor, query_rope: Tensor, keys: WorkspaceKeys, rows: Rows, scale: float) -> tuple[Tensor, Tensor]:
    expanded, sparse = keys.values is not None, rows.indices is not None
    if expanded and sparse:
        raise ValueError("top-k indices need the absorbed form, but the workspace has values for each head")
    values = keys.keys if keys.values is None else keys.values
    (tokens, heads, key), (count, rope), value = query.shape, keys.rope.shape, values.shape[2]
    dtype = operand_dtype(query.dtype, keys.keys.dtype)
    shape = AttentionShape(heads, key, rope, value, expanded, sparse, keys.keys.dtype, dtype)
    tile = for_attention(card_of(query.device), shape)
    programs, _, row_arguments = plan(rows, shape, tile)
    out, lse = query.new_empty(tokens, heads, value), query.new_empty(tokens, heads, dtype=float32)
    key_heads = heads if expanded else 1
    queries = strided(query, tokens, heads, key), strided(query_rope, tokens, heads, rope)
    key_view = strided(keys.keys, count, key_heads, key)
    value_view = strided(values, count, key_heads, value) if expanded else key_view
    workspace = key_view, strided(keys.rope, count, rope), value_view, keys.starts.contiguous()
    arguments = lse, *queries, *workspace, *row_arguments, float(scale), shape
    launch(prefill_kernel, (programs, 1, key_heads), tile, out, *arguments)
    return out, lse
