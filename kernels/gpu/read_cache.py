"""Dequantises slots of the cache: a tile at a time for decode, or into the prefill workspace."""

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels import layout as formats
from mixpass.kernels.gpu.launch import launch, slot_stride
from mixpass.kernels.gpu.numerics import cast, multiply
from mixpass.kernels.gpu.settings import for_rows
from mixpass.kernels.gpu.tiles import load_rows, padded, store_rows
from mixpass.kernels.layout import CacheLayout


@triton.jit
def _dequantize(starts: tl.tensor, valid: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Exact, in bf16. e4m3's NaN code needs no care, since its group's scale is not finite either."""
    width: tl.constexpr = padded(layout.rank)
    group: tl.constexpr = min(width, formats.SCALE_GROUP)
    groups = tl.arange(0, width // group)[None, :]
    scale_starts = (starts + layout.scale_offset).to(tl.pointer_type(tl.float32))
    scales = tl.load(scale_starts[:, None] + groups, valid[:, None] & (groups < layout.groups), other=0.0)
    # After a load of single bytes, Triton would pick a layout for the dots that ldmatrix cannot transpose.
    columns = tl.arange(0, width // 2)[None, :]
    wanted = valid[:, None] & (columns < layout.scale_offset // 2)
    pairs = tl.load(starts.to(tl.pointer_type(tl.int16))[:, None] + columns, wanted, other=0)
    codes = tl.interleave(pairs.to(tl.int8), (pairs >> 8).to(tl.int8))
    # With its sign kept on top and the rest moved up by 4, a code is the bf16 of 2**-120 times its value.
    small = (codes.to(tl.int16) << 4 & -0x7810).to(tl.bfloat16, bitcast=True)
    values = multiply(small, tl.full((), 127 + 120 << 7, tl.int16).to(tl.bfloat16, bitcast=True))
    values = values.reshape(starts.shape[0], width // group, group)
    return multiply(values, cast(scales, tl.bfloat16)[:, :, None]).reshape(starts.shape[0], width)


@triton.jit
def load_tokens(starts: tl.tensor, valid: tl.tensor, layout: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The latents and rope keys of the slots that begin at `starts`, padded with zeros."""
    if layout.quantized:
        latent = _dequantize(starts, valid, layout)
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
    latent, rope = load_tokens(cache + tl.load(slots + rows, valid).to(tl.int64) * stride, valid, layout)
    starts = workspace + rows.to(tl.int64) * (layout.rank + layout.rope)
    store_rows(starts, valid, layout.rank, latent)
    store_rows(starts + layout.rank, valid, layout.rope, rope)


def read_cache(cache: Tensor, layout: CacheLayout, slots: Tensor) -> Tensor:
    workspace = cache.new_empty(len(slots), layout.rank + layout.rope, dtype=layout.workspace_dtype)
    tile = for_rows(layout.rank)
    arguments = cache, slots.contiguous(), len(slots), slot_stride(cache, layout), layout
    launch(read_cache_kernel, (triton.cdiv(len(slots), tile.rows),), tile, workspace, *arguments)
    return workspace
