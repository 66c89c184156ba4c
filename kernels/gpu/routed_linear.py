"""The experts' matmuls as one launch, over rows sorted by expert. The weights are read where they lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.launch import Strided, launch, strided
from mixpass.kernels.gpu.numerics import cast, dot
from mixpass.kernels.gpu.settings import for_experts
from mixpass.kernels.gpu.tiles import padded, row_starts


@triton.jit
def routed_linear_kernel(
    out: tl.tensor,
    x: Strided,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    order: tl.tensor,
    bounds: tl.tensor,
    experts: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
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
            total = dot(left, tl.load(right_places, in_width & (inner[:, None] < inputs), other=0.0), total)
        places_out = out + rows[:, None] * outputs + columns[None, :]
        tl.store(places_out, cast(total, out.dtype.element_ty), valid[:, None] & in_width)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """A row whose expert does not exist gives NaN: raising would take a wait for the device."""
    count, outputs, inputs = weight.shape
    tile = for_experts(x.dtype)
    ascending, order = experts.sort()
    bounds = torch.searchsorted(ascending, torch.arange(count + 1, device=x.device), out_int32=True)
    out = x.new_full((len(x), outputs), torch.nan)
    tiles = len(x) // tile.rows + min(count, len(x))  # each expert in use may end in a partial tile
    arguments = strided(x, len(experts), inputs), weight, weight.stride(), order, bounds, count, outputs, inputs
    launch(routed_linear_kernel, (tiles * triton.cdiv(outputs, tile.columns),), tile, out, *arguments)
    return out
