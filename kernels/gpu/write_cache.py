"""Quantises tokens and writes them to their slots. A slot of -1, which pads a CUDA graph's step, is skipped."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels import layout as formats
from mixpass.kernels.gpu.launch import Strided, launch, strided
from mixpass.kernels.gpu.numerics import upcast
from mixpass.kernels.gpu.settings import for_rows
from mixpass.kernels.gpu.slots import cache_stride, is_compact, slot_starts
from mixpass.kernels.gpu.tiles import load_rows, row_starts, store_rows
from mixpass.kernels.layout import Layout

FIRST_SIXTEENTH = tl.constexpr(formats.SCALE_SIXTEENTHS.start)
END_SIXTEENTH = tl.constexpr(formats.SCALE_SIXTEENTHS.stop)


@triton.jit
def _round(sizes: tl.tensor) -> tl.tensor:
    """The nearest even e4m3 value of fp32 values from 0 to 448. sm_80 has no such conversion."""
    # Floats 2**20 times as large are as far apart as e4m3's values, so the addition does the rounding.
    exponents = tl.maximum(sizes.to(tl.int32, bitcast=True) & 0x7F800000, 127 - 6 << 23)
    large = (exponents + (20 << 23)).to(tl.float32, bitcast=True)
    return sizes + large - large


@triton.jit
def _best_factors(sizes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For each group within 448, the further scale with the least squared error, and its reciprocal."""
    peak = tl.max(sizes, axis=2, keep_dims=True)
    least = tl.full(peak.shape, 2**31 - 1, tl.int32)
    best, best_inverse = peak, peak
    for sixteenths in range(FIRST_SIXTEENTH, END_SIXTEENTH):
        significand = tl.cast(sixteenths, tl.float32) * 0.0625
        factor = tl.where(peak > formats.FP8_MAX * significand, 2 * significand, significand)
        inverse = tl.div_rn(1.0, factor)  # `/` is only approximate
        steps = (tl.abs(sizes - _round(sizes * inverse) * factor) * formats.ERROR_STEPS).to(tl.int32)
        error = tl.sum(steps * steps, axis=2, keep_dims=True)
        best, best_inverse = tl.where(error < least, factor, best), tl.where(error < least, inverse, best_inverse)
        least = tl.minimum(error, least)
    return best, best_inverse


@triton.jit
def _quantize(latent: tl.tensor, scale_group: tl.constexpr, search: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes [rows, width] and scales [rows, groups]: powers of two without `search`, and NaN if not finite."""
    group: tl.constexpr = min(latent.shape[1], scale_group)
    bits = upcast(latent).reshape(latent.shape[0], latent.shape[1] // group, group).to(tl.int32, bitcast=True)
    peak = tl.max(bits & 0x7FFFFFFF, axis=2, keep_dims=True)  # as integers, NaN is the greatest
    finite = peak < 0x7F800000
    # 448 is 1.75 * 2**8: a mantissa above 1.75 carries into the exponent.
    exponent = tl.maximum(((peak + 0x1FFFFF) >> 23) - 127 - 8, formats.MIN_SCALE_EXPONENT)
    scales = tl.where(finite, 127 + exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    sizes = tl.where(finite, bits & 0x7FFFFFFF, 0).to(tl.float32, bitcast=True)
    sizes *= (127 - exponent << 23).to(tl.float32, bitcast=True)
    if search:
        factors, inverses = _best_factors(sizes)
        scales *= factors
        sizes *= inverses
    # 2**-120 times an e4m3 value has its code for an exponent and first mantissa bits, even if it is subnormal.
    codes = (_round(sizes) * 2.0**-120).to(tl.int32, bitcast=True) >> 20 | bits >> 24 & 0x80
    return codes.to(tl.uint8).reshape(latent.shape), scales.reshape(latent.shape[0], latent.shape[1] // group)


@triton.jit(do_not_specialize=["slots", "count"])
def write_cache_kernel(
    cache: tl.tensor,
    latent: Strided,
    rope: Strided,
    slots: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)
    places = tl.load(slots + rows // layout.latents, rows < count, other=-1)
    valid = places >= 0
    starts, scale_starts = slot_starts(cache, stride, places, layout, rows % layout.latents)
    latent_starts, rope_keys = row_starts(latent, rows, 0), load_rows(row_starts(rope, rows, 0), valid, layout.rope)
    if is_compact(layout):
        body: tl.constexpr = layout.rank - layout.tail
        codes, scales = _quantize(load_rows(latent_starts, valid, body), formats.COMPACT_SCALE_GROUP, False)
        store_rows(starts, valid, body, codes)
        store_rows(scale_starts, valid, layout.groups, (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8))
        tails = load_rows(latent_starts + body, valid, layout.tail)
        store_rows((starts + layout.tail_offset).to(tl.pointer_type(tl.bfloat16)), valid, layout.tail, tails)
    elif layout.quantized:
        # Each part is written up to the next one's start, so that the padding is zero.
        codes, scales = _quantize(load_rows(latent_starts, valid, layout.rank), formats.SCALE_GROUP, True)
        store_rows(starts, valid, layout.scale_offset, codes)
        scale_starts = scale_starts.to(tl.pointer_type(tl.float32))
        store_rows(scale_starts, valid, layout.groups, scales)
        spare: tl.constexpr = (layout.rope_offset - layout.scale_offset) // 4 - layout.groups
        store_rows(scale_starts + layout.groups, valid, spare, tl.full((tile.rows, 4), 0, tl.float32))
        rope_starts = (starts + layout.rope_offset).to(tl.pointer_type(tl.bfloat16))
        store_rows(rope_starts, valid, (layout.row_bytes - layout.rope_offset) // 2, rope_keys)
    else:
        store_rows(starts, valid, layout.rank, load_rows(latent_starts, valid, layout.rank))
        store_rows(starts + layout.rank, valid, layout.rope, rope_keys)


def write_cache(cache: Tensor, layout: Layout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
    # A fused multiply-add in `_round` would break ties unlike the reference.
    tile, count = replace(for_rows(max(layout.rank, layout.rope)), fused=False), len(slots) * layout.latents
    tokens = strided(latent, count, layout.rank), strided(rope, count, layout.rope)
    arguments = *tokens, slots.contiguous(), count, cache_stride(cache, layout), layout
    launch(write_cache_kernel, (triton.cdiv(count, tile.rows),), tile, cache, *arguments)
