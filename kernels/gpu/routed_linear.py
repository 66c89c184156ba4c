"""The experts' matmuls as one launch, over rows sorted by expert. The weights are read where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.launch import Strided, launch, strided
from mixpass.kernels.gpu.numerics import cast, dot, from_e4m3, widen
from mixpass.kernels.gpu.settings import for_experts
from mixpass.kernels.gpu.tiles import padded, row_starts


@dataclass(frozen=True)
class Blocks:
    """An fp8 weight has a scale for each block. Its outputs are equal parts, and each part begins a new block."""

    outputs: int
    inputs: int
    part: int


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    blocks: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """`codes` [step, columns] begin at input `start`, and `scales` are their expert's."""
    across: tl.constexpr = (inputs + blocks.inputs - 1) // blocks.inputs
    down: tl.constexpr = (blocks.part + blocks.outputs - 1) // blocks.outputs
    rows = (columns // blocks.part * down + columns % blocks.part // blocks.outputs)[None, :]
    inner = start + tl.arange(0, 1 if blocks.inputs % tile.step == 0 else tile.step)[:, None]
    wanted = (columns[None, :] < outputs) & (inner < inputs)
    values = widen(from_e4m3(codes, False))
    values = tl.where(tl.abs(values) > 448, float("nan"), values)
    return values * tl.load(scales + rows * across + inner // blocks.inputs, wanted, other=0.0)


@triton.jit
def routed_linear_kernel(
    out: tl.tensor,
    x: Strided,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    experts: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    blocks: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Expert `e` has rows `order[bounds[e]:bounds[e + 1]]`. Their tiles are numbered expert after expert."""
    across: tl.constexpr = (outputs + tile.columns - 1) // tile.columns
    number = tl.program_id(0) // across
    every = tl.arange(0, padded(experts))
    counts = tl.load(bounds + every + 1, every < experts, other=0) - tl.load(bounds + every, every < experts, other=0)
    tiles = tl.cdiv(counts, tile.rows)
    earlier = tl.cumsum(tiles, axis=0) <= number
    expert = tl.sum(earlier.to(tl.int32))
    if expert < experts:
        top = tl.load(bounds + expert) + (number - tl.sum(tl.where(earlier, tiles, 0))) * tile.rows
        places = top + tl.arange(0, tile.rows)
        valid = places < tl.load(bounds + expert + 1)
        rows = tl.load(order + places, valid, other=0)
        columns = tl.program_id(0) % across * tile.columns + tl.arange(0, tile.columns)
        x_starts = row_starts(x, rows, 0)[:, None]
        weight_starts = weight + expert.to(tl.int64) * weight_strides[0] + columns.to(tl.int64) * weight_strides[1]
        in_width = columns[None, :] < outputs
        total = tl.full((tile.rows, tile.columns), 0, tl.float32)
        for start in range(0, inputs, tile.step):
            inner = start + tl.arange(0, tile.step)
            left = tl.load(x_starts + inner[None, :], valid[:, None] & (inner[None, :] < inputs), other=0.0)
            right_places = weight_starts[None, :] + inner[:, None].to(tl.int64) * weight_strides[2]
            right = tl.load(right_places, in_width & (inner[:, None] < inputs), other=0)
            if blocks is not None:
                own_scales = scales + expert * scale_stride
                right = cast(_dequantize(right, own_scales, start, columns, outputs, inputs, blocks, tile), left.dtype)
            total = dot(left, right, total)
        places_out = out + rows[:, None] * outputs + columns[None, :]
        tl.store(places_out, cast(total, out.dtype.element_ty), valid[:, None] & in_width)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """A row whose expert does not exist gives NaN: raising would take a wait for the device."""
    return _launch(x, weight, experts, None, None)


def routed_fp8_linear(
    x: Tensor, weight: Tensor, experts: Tensor, scales: Tensor, block: Sequence[int], parts: int
) -> Tensor:
    """`routed_linear` on e4m3 weights, dequantised in registers. `scales` are [experts, blocks down, blocks across]."""
    count, outputs, inputs = weight.shape
    blocks = Blocks(block[0], block[1], outputs // parts)
    shape = count, parts * triton.cdiv(blocks.part, blocks.outputs), triton.cdiv(inputs, blocks.inputs)
    if (weight.dtype, scales.shape) != (torch.float8_e4m3fn, shape):
        raise ValueError(f"need e4m3 weights and scales {list(shape)}, not {weight.dtype} and {list(scales.shape)}")
    return _launch(x, weight.view(torch.uint8), experts, scales.float().contiguous(), blocks)


def _launch(x: Tensor, weight: Tensor, experts: Tensor, scales: Tensor | None, blocks: Blocks | None) -> Tensor:
    count, outputs, inputs = weight.shape
    tile = for_experts(x.dtype, quantized=blocks is not None)
    ascending, order = experts.sort()
    bounds = torch.searchsorted(ascending, torch.arange(count + 1, device=x.device), out_int32=True)
    out = x.new_full((len(x), outputs), torch.nan)
    tiles = len(x) // tile.rows + min(count, len(x))  # each expert in use may end in a partial tile
    weights = weight, weight.stride(), scales, None if scales is None else scales.stride(0)
    arguments = strided(x, len(experts), inputs), *weights, order, bounds, count, outputs, inputs, blocks
    launch(routed_linear_kernel, (tiles * triton.cdiv(outputs, tile.columns),), tile, out, *arguments)
    return out
