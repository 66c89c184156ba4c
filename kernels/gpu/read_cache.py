"""Dequantises slots of the cache: a tile at a time for decode, or into the prefill workspace."""

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels import layout as formats
from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.numerics import cast, from_e4m3, multiply
from mixpass.kernels.gpu.settings import for_rows
from mixpass.kernels.gpu.slots import cache_stride, is_compact, slot_starts
from mixpass.kernels.gpu.tiles import load_rows, padded, store_rows
from mixpass.kernels.layout import Layout


@triton.jit
def _dequantize(
    starts: tl.tensor,
    valid: tl.tensor,
    scales: tl.tensor,
    stored: tl.constexpr,
    width: tl.constexpr,
    opaque: tl.constexpr,
) -> tl.tensor:
    """[rows, width] from `stored` bytes. Exact in bf16, as a code and a scale have four significant bits each.

    e4m3's NaN code needs no care, since its group's scale is not finite either.
    """
    columns = tl.arange(0, width)[None, :]
    values = from_e4m3(tl.load(starts[:, None] + columns, valid[:, None] & (columns < stored), other=0), opaque)
    values = values.reshape(starts.shape[0], scales.shape[1], width // scales.shape[1])
    return multiply(values, scales[:, :, None]).reshape(starts.shape[0], width)


@triton.jit
def _load_compact(
    starts: tl.tensor, scale_starts: tl.tensor, valid: tl.tensor, layout: tl.constexpr, opaque: tl.constexpr
) -> tl.tensor:
    rows: tl.constexpr = starts.shape[0]
    width: tl.constexpr = padded(layout.rank)
    body: tl.constexpr = layout.rank - layout.tail
    # Whole words, since the least asynchronous copy is four bytes.
    groups = tl.arange(0, max(1, width // formats.COMPACT_SCALE_GROUP))[None, :]
    words = scale_starts.to(tl.pointer_type(tl.int32))[:, None] + groups // 4
    exponents = tl.load(words, valid[:, None] & (groups < layout.groups), other=0) >> groups % 4 * 8 & 0xFF
    scales = tl.where(exponents == 255, 0x7FC0, exponents << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
    latent = _dequantize(starts, valid, scales, layout.tail_offset, width, opaque)
    # The tail is loaded once, turned so that repeating it along the row puts it in its columns.
    period: tl.constexpr = padded(layout.tail)
    turned = tl.arange(0, period)[None, :]
    if body % period != 0:
        turned = (turned - body) & (period - 1)
    tail_starts = (starts + layout.tail_offset).to(tl.pointer_type(tl.bfloat16))
    tail = tl.load(tail_starts[:, None] + turned, valid[:, None] & (turned < layout.tail), other=0.0)
    tails = tail[:, None, :].broadcast_to(rows, width // period, period).reshape(rows, width)
    columns = tl.arange(0, width)[None, :]
    latent = tl.where(columns < body, latent, tails)
    if layout.rank < width:
        latent = tl.where(columns < layout.rank, latent, cast(tl.full((), 0, tl.float32), tl.bfloat16))
    return latent


@triton.jit
def load_tokens(
    cache: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    valid: tl.tensor,
    layout: tl.constexpr,
    opaque: tl.constexpr,
    latents: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """One of the `latents` in each of `slots` and its rope key, padded with zeros. `from_e4m3` explains `opaque`."""
    starts, scale_starts = slot_starts(cache, stride, slots, layout, latents)
    if is_compact(layout):
        latent = _load_compact(starts, scale_starts, valid, layout, opaque)
        rope_starts = starts.to(tl.pointer_type(tl.bfloat16))
    elif layout.quantized:
        width: tl.constexpr = padded(layout.rank)
        groups = tl.arange(0, max(1, width // formats.SCALE_GROUP))[None, :]
        places = scale_starts.to(tl.pointer_type(tl.float32))[:, None] + groups
        scales = tl.load(places, valid[:, None] & (groups < layout.groups), other=0.0)
        latent = _dequantize(starts, valid, cast(scales, tl.bfloat16), layout.scale_offset, width, opaque)
        rope_starts = (starts + layout.rope_offset).to(tl.pointer_type(tl.bfloat16))
    else:
        latent = load_rows(starts, valid, layout.rank)
        rope_starts = starts + layout.rank
    return latent, load_rows(rope_starts, valid, layout.rope)


@triton.jit(do_not_specialize=["slots", "count"])
def read_cache_kernel(
    workspace: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)
    valid = rows < count
    places = tl.load(slots + rows // layout.latents, valid)
    latent, rope = load_tokens(cache, stride, places, valid, layout, False, rows % layout.latents)
    starts = workspace + rows.to(tl.int64) * (layout.rank + layout.rope)
    store_rows(starts, valid, layout.rank, latent)
    store_rows(starts + layout.rank, valid, layout.rope, rope)


def read_cache(cache: Tensor, layout: Layout, slots: Tensor) -> Tensor:
    tile, count = for_rows(max(layout.rank, layout.rope)), len(slots) * layout.latents
    workspace = cache.new_empty(count, layout.rank + layout.rope, dtype=layout.workspace_dtype)
    arguments = cache, slots.contiguous(), count, cache_stride(cache, layout), layout
    launch(read_cache_kernel, (triton.cdiv(count, tile.rows),), tile, workspace, *arguments)
    return workspace
