"""Reads a stored weight and dequantizes it: a tile at a time for the linear kernel, or the whole of it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.codes import values_of
from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.numerics import cast, multiply, upcast
from mixpass.kernels.gpu.settings import DEQUANTIZE, WeightShape
from mixpass.kernels.gpu.tiles import within
from mixpass.kernels.weights import PLAIN, Packed, Weight


def stored(weight: Weight) -> tuple[Tensor, Tensor | None, WeightShape]:
    """The plain weights or the codes, and the scales, as a kernel takes them. Triton has no e8m0, so that is bytes."""
    *stack, outputs, inputs = weight.shape
    if not isinstance(weight, Packed):
        return weight, None, WeightShape(math.prod(stack), outputs, inputs, (0, *weight.stride())[-3:], PLAIN)
    weight.check()
    weight = weight.row_major()
    form, codes = weight.format, weight.codes.view(torch.uint8).contiguous()
    scales = weight.scales.view(torch.uint8 if form.scale_dtype.itemsize == 1 else form.scale_dtype).contiguous()
    strides = outputs * codes.shape[-1], codes.shape[-1], 1
    return codes, scales, WeightShape(math.prod(stack), outputs, inputs, strides, form)


@triton.jit
def _load_scales(
    scales: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    k_iteration: tl.tensor,
    shape: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """[columns, groups], for the groups of inputs in this K-iteration. They are zero past the weight's edges."""
    group: tl.constexpr = min(shape.group, step)
    part: tl.constexpr = shape.outputs // shape.format.parts
    height: tl.constexpr = shape.format.block[0]
    width: tl.constexpr = min(shape.format.block[1], shape.inputs)
    down = (expert * shape.format.parts + columns // part) * tl.cdiv(part, height) + columns % part // height
    groups = k_iteration * (step // group) + tl.arange(0, step // group)
    places = scales + down[:, None] * tl.cdiv(shape.inputs, width) + groups[None, :] // (width // group)
    wanted = within(columns, shape.outputs)[:, None] & within(groups, shape.inputs // group)[None, :]
    loaded = tl.load(places, wanted, other=0)
    if loaded.dtype == tl.uint8:
        # e8m0 is a bf16's exponent. The mantissa's top bit makes 0 stand for 2**-127, and 255 for NaN.
        exponents = loaded.to(tl.int32)
        bits = exponents << 7 | tl.where((exponents + 1) & 0xFE == 0, 0x40, 0)
        loaded = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return loaded


@triton.jit
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    columns: tl.tensor,
    k_iteration: tl.tensor,
    dtype: tl.constexpr,
    shape: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """[columns, step] in `dtype`: these outputs' weights, from input `k_iteration * step` on. `expert` is int64."""
    name: tl.constexpr = shape.format.codes
    per_byte: tl.constexpr = shape.format.per_byte
    inner = k_iteration * (step // per_byte) + tl.arange(0, step // per_byte)
    starts = weight + expert * shape.strides[0] + columns[:, None].to(tl.int64) * shape.strides[1]
    wanted = within(columns, shape.outputs)[:, None] & within(inner, shape.inputs // per_byte)[None, :]
    values = tl.load(starts + inner[None, :].to(tl.int64) * shape.strides[2], wanted, other=0)
    if scales is not None:
        factors = _load_scales(scales, expert, columns, k_iteration, shape, step)[:, :, None]
        values = values_of(values, name, per_byte)
        values = values.reshape(columns.shape[0], factors.shape[1], step // factors.shape[1])
        if values.dtype == dtype and factors.dtype == dtype:  # The product is exact in fp32, so this rounds alike.
            values = multiply(values, factors)
        else:
            values = cast(upcast(values, paired=True) * upcast(factors), dtype)
        values = values.reshape(columns.shape[0], step)
    return values


@triton.jit
def dequantize_kernel(
    out: tl.tensor, weight: tl.tensor, scales: tl.tensor, shape: tl.constexpr, tile: tl.constexpr
) -> None:
    k_iterations, across = tl.cdiv(shape.inputs, tile.step), tl.cdiv(shape.outputs, tile.columns)
    k_iteration, number = tl.program_id(0) % k_iterations, tl.program_id(0) // k_iterations
    expert, columns = (number // across).to(tl.int64), number % across * tile.columns + tl.arange(0, tile.columns)
    inner = k_iteration * tile.step + tl.arange(0, tile.step)
    values = load_weights(weight, scales, expert, columns, k_iteration, out.dtype.element_ty, shape, tile.step)
    places = out + (expert * shape.outputs + columns[:, None]) * shape.inputs + inner[None, :]
    tl.store(places, values, within(columns, shape.outputs)[:, None] & within(inner, shape.inputs)[None, :])


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    (codes, scales, shape), tile = stored(weight), DEQUANTIZE
    out = codes.new_empty(weight.shape, dtype=dtype)
    programs = shape.experts * triton.cdiv(shape.outputs, tile.columns) * triton.cdiv(shape.inputs, tile.step)
    launch(dequantize_kernel, (programs,), tile, out, codes, scales, shape)
    return out
