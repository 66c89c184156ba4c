"""Quantises tokens and writes them to their slots."""

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels import layout as formats
from mixpass.kernels.gpu.launch import Strided, launch, slot_stride, strided
from mixpass.kernels.gpu.numerics import widen
from mixpass.kernels.gpu.settings import for_rows
from mixpass.kernels.gpu.tiles import load_rows, row_starts, store_rows
from mixpass.kernels.layout import CacheLayout


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest even code of fp32 values within +-448, in integers: sm_80 has no such conversion."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (127 - 7 << 3)
    # Floats near 2**14 are 2**-9 apart, as e4m3's subnormals are, so the addition does the rounding.
    subnormal = (tl.abs(x) + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    return tl.where(tl.abs(x) < 2.0**-6, subnormal, normal) | (bits >> 24 & 0x80)


@triton.jit
def _quantize(latent: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Codes [rows, width] and scales [rows, groups]. A group that is not finite gets a NaN scale."""
    group: tl.constexpr = min(latent.shape[1], formats.SCALE_GROUP)
    groups = widen(latent).reshape(latent.shape[0], latent.shape[1] // group, group)
    peak = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=2)  # as integers, NaN is the greatest
    finite = peak < 0x7F800000
    # 448 is 1.75 * 2**8: a mantissa above 1.75 carries into the exponent.
    exponent = tl.maximum(((peak + 0x1FFFFF) >> 23) - 127 - 8, formats.MIN_SCALE_EXPONENT)
    codes = _e4m3(groups * (127 - exponent << 23).to(tl.float32, bitcast=True)[:, :, None])
    codes = tl.where(finite[:, :, None], codes, 0x7F).to(tl.uint8).reshape(latent.shape)
    return codes, tl.where(finite, 127 + exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)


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
    valid = rows < count
    starts = cache + tl.load(slots + rows, valid).to(tl.int64) * stride
    values = load_rows(row_starts(latent, rows, 0), valid, layout.rank)
    if layout.quantized:
        # Each part is written up to the next one's start, so that the padding is zero.
        codes, scales = _quantize(values)
        store_rows(starts, valid, layout.scale_offset, codes)
        scale_starts = (starts + layout.scale_offset).to(tl.pointer_type(tl.float32))
        store_rows(scale_starts, valid, layout.groups, scales)
        spare: tl.constexpr = (layout.rope_offset - layout.scale_offset) // 4 - layout.groups
        store_rows(scale_starts + layout.groups, valid, spare, tl.full((tile.rows, 4), 0, tl.float32))
        rope_starts = (starts + layout.rope_offset).to(tl.pointer_type(tl.bfloat16))
    else:
        store_rows(starts, valid, layout.rank, values)
        rope_starts = starts + layout.rank
    rope_width: tl.constexpr = (layout.bytes_per_token - layout.rope_offset) // 2 if layout.quantized else layout.rope
    store_rows(rope_starts, valid, rope_width, load_rows(row_starts(rope, rows, 0), valid, layout.rope))


def write_cache(cache: Tensor, layout: CacheLayout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
    tile, count = for_rows(layout.rank), len(slots)
    tokens = strided(latent, count, layout.rank), strided(rope, count, layout.rope)
    arguments = *tokens, slots.contiguous(), count, slot_stride(cache, layout), layout
    launch(write_cache_kernel, (triton.cdiv(count, tile.rows),), tile, cache, *arguments)
