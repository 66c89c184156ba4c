"""The matmul kernel, for packed or joined dense weights and for all experts. Weights are dequantized in registers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Matmuls:
    """The weights that one launch multiplies its input by. Their outputs are numbered one weight after another."""

    shapes: tuple[settings.WeightShape, ...]
    lists: int  # of routed rows: one for each expert, and perhaps one for the rows of none
    gating: Gating | None
    whole: bool  # whether the inputs are never split among programs


@triton.constexpr_function
def _before(work: Matmuls, at: int | None, unit: int = 1) -> int:
    """The outputs of the weights before this one, or of all, in whole units for each weight."""
    return sum(-(-shape.outputs // unit) for shape in work.shapes[:at])


@triton.constexpr_function
def _shape(work: Matmuls, at: int) -> settings.WeightShape:
    return work.shapes[at]


@triton.jit
def _output_tile(
    out: tl.tensor,
    parts: tl.tensor,
    x: Strided,
    count: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: Routes,
    number: tl.tensor,
    across: tl.tensor,
    at: tl.constexpr,
    work: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Tile `number` of the rows by tile `across` of one weight's outputs.

    With gating, a tile holds the gate and the up projection of half as many outputs, and row `r` reads its token.
    """
    shape: tl.constexpr = _shape(work, at)
    gating: tl.constexpr = work.gating
    halves: tl.constexpr = 1 if gating is None else 2
    span: tl.constexpr = tile.columns // halves
    width: tl.constexpr = shape.outputs // halves
    left, lanes = across * span, tl.arange(0, tile.columns)
    columns = left + (lanes if gating is None else lanes // span * width + lanes % span)
    split, splits = tl.program_id(1), tl.num_programs(1)
    if routes is None:
        expert, top, end = tl.cast(0, tl.int64), number * tile.rows, count
    else:
        expert, top, end = _routed_rows(routes, number, work.lists, tile)
    if top < end:
        stray = expert == shape.experts if work.lists > shape.experts else False
        if work.lists > shape.experts:
            expert = tl.where(stray, 0, expert)
        rows = top + tl.arange(0, tile.rows)
        valid = rows < end
        rows = rows.to(tl.int64) if routes is None else tl.load(routes.order + rows, valid, other=0).to(tl.int64)
        x_starts = row_starts(x, rows if gating is None else rows // gating.top_k, 0)[:, None]
        # The weights are the left operand, since wgmma takes only that one from registers.
        total = tl.full((tile.columns, tile.rows), 0, tl.float32)
        for k_iteration in range(split, tl.where(stray, 0, tl.cdiv(shape.inputs, tile.step)), splits):
            inner = k_iteration * tile.step + tl.arange(0, tile.step)
            present = valid[:, None] & within(inner, shape.inputs)[None, :]
            inputs = tl.load(x_starts + inner[None, :], present, other=0.0)
            weights = load_weights(weight, scales, expert, columns, k_iteration, inputs.dtype, shape, tile.step)
            total = dot(weights, inputs.T, total)
        if work.lists > shape.experts:
            total = tl.where(stray, float("nan"), total)
        if gating is not None:
            total = gated(total, gating)
        written = left + tl.arange(0, span)
        in_width = within(written, width)
        if bias is not None:
            total += upcast(tl.load(bias + written, in_width & (split == 0), other=0.0))[:, None]
        wanted = in_width[:, None] & valid[None, :]
        if work.whole or splits == 1:
            tl.store(out + rows[None, :] * width + written[:, None], cast(total, out.dtype.element_ty), wanted)
        else:
            starts = parts + (rows * splits + split) * _before(work, None) + _before(work, at)
            tl.store(starts[None, :] + written[:, None], total, wanted)


@triton.jit(do_not_specialize=["count"])
def linear_kernel(
    outs: tl.tuple,
    parts: tl.tensor,
    x: Strided,
    count: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    routes: Routes,
    work: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is (tiles of the outputs, splits of the inputs). Several splits write parts [T, splits, out] in fp32."""
    tiles: tl.constexpr = _before(work, None, tile.columns)
    first, place = tl.program_id(0) // (BAND * tiles) * BAND, tl.program_id(0) % (BAND * tiles)
    band = tl.minimum(BAND, tl.num_programs(0) // tiles - first)
    number, across = first + place % band, place // band
    for at in tl.static_range(len(outs)):
        own = across - _before(work, at, tile.columns)
        if len(outs) == 1 or (own >= 0) & (across < _before(work, at + 1, tile.columns)):
            _output_tile(
                outs[at], parts, x, count, weights[at], scales[at], biases[at], routes, number, own, at, work, tile
            )


@triton.jit(do_not_specialize=["splits"])
def sum_parts_kernel(
    outs: tl.tuple, parts: tl.tensor, splits: tl.tensor, work: tl.constexpr, tile: tl.constexpr
) -> None:
    outputs: tl.constexpr = _before(work, None)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile.columns + tl.arange(0, tile.columns)
    every = tl.arange(0, tile.step)[:, None]
    some = tl.load(parts + (row * splits + every) * outputs + columns, (every < splits) & (columns < outputs), other=0)
    total = cast(tl.sum(some, axis=0), outs[0].dtype.element_ty)
    for at in tl.static_range(len(outs)):
        own, width = columns - _before(work, at), _shape(work, at).outputs
        tl.store(outs[at] + row * width + own, total, (own >= 0) & (own < width))


def matmuls(
    x: Tensor,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None],
    routes: Routes | None = None,
    fused: bool = False,
    gating: Gating | None = None,
    invariant: bool = False,
) -> tuple[Tensor, ...]:
    """Dense layers, or with `routes` each row's expert. Several weights must have the same tile for few rows.

    A row of no expert gives NaN. In a `fused` MoE block it is not written, and the inputs are never split.
    If `invariant`, a row's bits do not depend on the other rows: there is one tile, and no split.
    """
    (data, scales, shapes), gpu = zip(*map(stored, weights), strict=True), gpu_of(x.device)
    for weight, bias, shape in zip(weights, biases, shapes, strict=True):
        if len(weight.shape) != (3 if routes else 2):
            raise ValueError(f"a weight {list(weight.shape)} has the wrong rank for this kernel")
        if bias is not None and bias.shape != (shape.outputs,):
            raise ValueError(f"a bias {list(bias.shape)} does not fit a weight {list(weight.shape)}")
        if shape.inputs != shapes[0].inputs:
            raise ValueError(f"weights {list(weights[0].shape)} and {list(weight.shape)} cannot share an input")
    joined_plain = len(weights) > 1 and not isinstance(weights[0], Packed)
    whole, inputs = fused or invariant or joined_plain, shapes[0].inputs
    work = Matmuls(shapes, len(routes.bounds) - 1 if routes else 0, gating, whole)
    rows, (top_k, halves) = len(routes.order if routes else x), (gating.top_k, 2) if gating else (1, 1)
    x_rows, outputs = strided(x, rows // top_k, inputs), sum(shape.outputs for shape in shapes)
    added = tuple(None if bias is None else bias.contiguous() for bias in biases)

    def run(count: int, tile: settings.LaunchSettings) -> tuple[Tensor, ...]:
        # Each list in use may end in a partial tile.
        tiles = count // tile.rows + min(work.lists, count) if routes else triton.cdiv(count, tile.rows)
        programs = tiles * sum(triton.cdiv(shape.outputs, tile.columns) for shape in shapes)
        splits = 1 if whole else settings.input_splits(gpu, tile, programs, inputs)
        summed = splits > 1 or not (count or whole)  # A call on no rows is for compiling.
        outs = tuple(x.new_empty(count, shape.outputs // halves) for shape in shapes)
        parts = x.new_empty((count, splits, outputs) if summed else 1, dtype=torch.float32)
        launch(linear_kernel, (programs, splits), tile, outs, parts, x_rows, count, data, scales, added, routes, work)
        if summed:
            grid = count, triton.cdiv(outputs, settings.SUM_PARTS.columns)
            launch(sum_parts_kernel, grid, settings.SUM_PARTS, outs, parts, splits, work)
        return outs

    few, many = settings.for_linear(gpu, shapes[0], x.dtype, gating is not None)
    if joined_plain:
        few = settings.JOINED_PLAIN
    if len(weights) > 1 or invariant:
        many = few
    # Triton compiles a kernel at its first launch, and no later batch may have to wait for that.
    if (kind := (gpu, x.device, x.dtype, work, *(bias is None for bias in biases), invariant)) not in compiled:
        run(0, few)
        run(0, many)
        compiled.add(kind)
    return run(rows, few if rows <= settings.FEW_ROWS * shapes[0].experts else many)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """With few rows a launch costs as much as a matmul, so weights that take the same tile share one."""
    launches: dict[Hashable, list[int]] = defaultdict(list)
    for at, weight in enumerate(weights):
        if len(x) > settings.FEW_ROWS or len(weights) == 1:
            launches[at].append(at)
        elif isinstance(weight, Packed):
            launches[settings.for_linear(gpu_of(x.device), stored(weight)[2], x.dtype)[0]].append(at)
        else:
            launches[settings.JOINED_PLAIN if x.itemsize == 2 else at].append(at)
    results: dict[int, Tensor] = {}
    for places in launches.values():
        own, added = [weights[at] for at in places], [biases[at] for at in places]
        if len(own) > 1 or isinstance(own[0], Packed):
            results.update(zip(places, matmuls(x, own, added), strict=True))
        else:
            results[places[0]] = reference.linear(x, own[0], added[0])
    return [results[at] for at in range(len(weights))]


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    """One launch, over rows grouped by expert.

    A row whose expert does not exist gives NaN: raising would synchronize with the device.
    """
    return matmuls(x, [weight], [None], group_rows(experts, weight.shape[0], strays=True))[0]


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS writes each token's heads side by side, as the output projection reads them."""
    if not x.stride(1):  # One latent is expanded, and prefill reads a head at a time.
        return reference.head_linear(x, weight)
    out = x.new_empty(len(x), *weight.shape[:2])
    torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    return out
