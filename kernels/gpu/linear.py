"""The matmul kernel, for packed dense weights and for all experts. Weights are dequantized in registers."""

from collections.abc import Hashable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels import reference
from mixpass.kernels.gpu import settings
from mixpass.kernels.gpu.dequantize import load_weights, stored
from mixpass.kernels.gpu.gating import Gating, gated
from mixpass.kernels.gpu.group_rows import Routes, group_rows
from mixpass.kernels.gpu.launch import Strided, gpu_of, launch, strided
from mixpass.kernels.gpu.numerics import cast, dot, upcast
from mixpass.kernels.gpu.tiles import padded, row_starts, within
from mixpass.kernels.weights import Packed, Weight

BAND = tl.constexpr(8)  # So many tiles of rows run side by side, and share the weights in the L2 cache.

compiled: set[Hashable] = set()  # the kinds of launch whose kernels are all compiled


@triton.jit
def _routed_rows(routes: Routes, number: tl.tensor, experts: tl.constexpr, tile: tl.constexpr) -> tl.tuple:
    """A tile's expert, its first place in `routes.order`, and the end of its expert's places.

    Tiles are numbered expert after expert. Past the last one, all three are 0.
    """
    every = tl.arange(0, padded(experts))
    firsts = tl.load(routes.bounds + every, every < experts, other=0)
    ends = tl.load(routes.bounds + every + 1, every < experts, other=0)
    tiles = tl.cdiv(ends - firsts, tile.rows)
    own = number - (tl.cumsum(tiles, axis=0) - tiles)
    found = (own >= 0) & (own < tiles)
    top = tl.sum(tl.where(found, firsts + own * tile.rows, 0))
    return tl.sum(tl.where(found, every, 0)).to(tl.int64), top, tl.sum(tl.where(found, ends, 0))


@triton.jit(do_not_specialize=["bias", "count"])
def linear_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    x: Strided,
    count: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: Routes,
    gating: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is (tiles of the output, splits of the inputs). Several splits write parts [T, splits, out] in fp32.

    With `gating`, a tile holds the gate and the up projection of half as many outputs, and row `r` reads its token.
    """
    across: tl.constexpr = (shape.outputs + tile.columns - 1) // tile.columns
    first, place = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    band = tl.minimum(BAND, tl.num_programs(0) // across - first)
    number, lanes = first + place % band, tl.arange(0, tile.columns)
    halves: tl.constexpr = 1 if gating is None else 2
    span: tl.constexpr = tile.columns // halves
    width: tl.constexpr = shape.outputs // halves
    left = place // band * span
    columns = left + (lanes if gating is None else lanes // span * width + lanes % span)
    split, splits = tl.program_id(1), tl.num_programs(1)
    if routes is None:
        expert, top, end = tl.cast(0, tl.int64), number * tile.rows, count
    else:
        expert, top, end = _routed_rows(routes, number, shape.experts, tile)
    if top >= end:
        return
    rows = top + tl.arange(0, tile.rows)
    valid = rows < end
    rows = rows.to(tl.int64) if routes is None else tl.load(routes.order + rows, valid, other=0).to(tl.int64)
    x_starts = row_starts(x, rows if gating is None else rows // gating.top_k, 0)[:, None]
    # The weights are the left operand, since wgmma takes only that one from registers.
    total = tl.full((tile.columns, tile.rows), 0, tl.float32)
    for k_iteration in range(split, tl.cdiv(shape.inputs, tile.step), splits):
        inner = k_iteration * tile.step + tl.arange(0, tile.step)
        inputs = tl.load(x_starts + inner[None, :], valid[:, None] & within(inner, shape.inputs)[None, :], other=0.0)
        weights = load_weights(weight, scales, expert, columns, k_iteration, inputs.dtype, shape, tile.step)
        total = dot(weights, inputs.T, total)
    if gating is not None:
        total, columns = gated(total, gating), left + tl.arange(0, span)
    in_width = within(columns, width)
    if bias is not None:
        total += upcast(tl.load(bias + columns, in_width & (split == 0), other=0.0))[:, None]
    places = (rows * splits + split)[None, :] * width + columns[:, None]
    wanted = in_width[:, None] & valid[None, :]
    if splits == 1:
        tl.store(out + places, cast(total, out.dtype.element_ty), wanted)
    else:
        tl.store(parts + places, total, wanted)


@triton.jit(do_not_specialize=["splits"])
def sum_parts_kernel(
    out: tl.tensor, parts: tl.tensor, splits: tl.tensor, outputs: tl.constexpr, tile: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile.columns + tl.arange(0, tile.columns)
    every = tl.arange(0, tile.step)[:, None]
    some = tl.load(parts + (row * splits + every) * outputs + columns, (every < splits) & (columns < outputs), other=0)
    tl.store(out + row * outputs + columns, cast(tl.sum(some, axis=0), out.dtype.element_ty), columns < outputs)


def matmul(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    routes: Routes | None,
    fused: bool = False,
    gating: Gating | None = None,
) -> Tensor:
    """A dense layer, or with `routes` each row's expert. A row that no expert has gives NaN.

    In a `fused` MoE block such a row is not written, and the inputs are never split, so the call is one launch.
    """
    (data, scales, shape), gpu = stored(weight), gpu_of(x.device)
    if len(weight.shape) != (3 if routes else 2):
        raise ValueError(f"a weight {list(weight.shape)} has the wrong rank for this kernel")
    if bias is not None and bias.shape != (shape.outputs,):
        raise ValueError(f"a bias {list(bias.shape)} does not fit a weight {list(weight.shape)}")
    rows, (top_k, halves) = len(routes.order if routes else x), (gating.top_k, 2) if gating else (1, 1)
    x_rows = strided(x, rows // top_k, shape.inputs)
    bias = None if bias is None else bias.contiguous()

    def run(count: int, tile: settings.LaunchSettings) -> Tensor:
        # Each expert in use may end in a partial tile.
        tiles = count // tile.rows + min(shape.experts, count) if routes else triton.cdiv(count, tile.rows)
        programs = tiles * triton.cdiv(shape.outputs, tile.columns)
        splits = 1 if fused else settings.input_splits(gpu, tile, programs, shape.inputs)
        summed = splits > 1 or not (count or fused)  # A call on no rows is for compiling.
        out = x.new_empty(count, shape.outputs // halves)
        parts = x.new_empty((count, splits, shape.outputs) if summed else 1, dtype=torch.float32)
        if routes and not fused:
            (parts if summed else out).fill_(torch.nan)
        operands = x_rows, count, data, scales, bias, routes, gating, shape
        launch(linear_kernel, (programs, splits), tile, out, parts, *operands)
        if summed:
            grid = count, triton.cdiv(shape.outputs, settings.SUM_PARTS.columns)
            launch(sum_parts_kernel, grid, settings.SUM_PARTS, out, parts, splits, shape.outputs)
        return out

    few, many = settings.for_linear(gpu, shape, x.dtype, gating is not None)
    # Triton compiles a kernel at its first launch, and no later batch may have to wait for that.
    if (kind := (gpu, x.device, x.dtype, shape, bias is None, routes is None, fused, gating)) not in compiled:
        run(0, few)
        run(0, many)
        compiled.add(kind)
    return run(rows, few if rows <= settings.FEW_ROWS * shape.experts else many)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return [
        matmul(x, weight, bias, None) if isinstance(weight, Packed) else reference.linear(x, weight, bias)
        for weight, bias in zip(weights, biases, strict=True)
    ]


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    """One launch, over rows grouped by expert.

    A row whose expert does not exist gives NaN: raising would synchronize with the device.
    """
    return matmul(x, weight, None, group_rows(experts, weight.shape[0]))
