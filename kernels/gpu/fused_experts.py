"""An MoE block in four launches: group the rows, the gated GEMM, the down GEMM, and the weighted sum.

A row is one of a token's top-k choices. No sum uses atomics or is split among programs, so its order is fixed.
"""

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.gating import Gating
from mixpass.kernels.gpu.group_rows import group_rows
from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.linear import matmuls
from mixpass.kernels.gpu.numerics import cast, upcast
from mixpass.kernels.gpu.settings import SUM_EXPERTS
from mixpass.kernels.gpu.tiles import within
from mixpass.kernels.weights import Weight


@triton.jit(do_not_specialize=["ids", "routing"])
def sum_experts_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    routing: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile.columns + tl.arange(0, tile.columns)
    total = tl.full((tile.columns,), 0, tl.float32)
    for choice in tl.static_range(top_k):
        row = token * top_k + choice
        expert = tl.load(ids + row)
        written = (expert >= 0) & (expert < experts)
        output = tl.load(rows + row * width + columns, written & within(columns, width), other=0.0)
        total += upcast(output) * tl.load(routing + row, written, other=0.0)
    tl.store(out + token * width + columns, cast(total, out.dtype.element_ty), within(columns, width))


def fused_experts(
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    gate_up: Weight,
    down: Weight,
    activation: str,
    limit: float,
    invariant: bool = False,
) -> Tensor:
    (tokens, top_k), (experts, width, intermediate) = ids.shape, down.shape
    if (x.shape, routing.shape, gate_up.shape) != ((tokens, width), ids.shape, (experts, 2 * intermediate, width)):
        shapes = ", ".join(str(list(each.shape)) for each in (x, routing, gate_up))
        raise ValueError(
            f"x, routing and gate_up are {shapes}, which do not fit ids {list(ids.shape)} and down {list(down.shape)}"
        )
    routes, out = group_rows(ids, experts), x.new_empty(x.shape)
    (gated,) = matmuls(
        x, [gate_up], [None], routes, fused=True, gating=Gating(activation, limit, top_k), invariant=invariant
    )
    (rows,) = matmuls(gated, [down], [None], routes, fused=True, invariant=invariant)
    grid = tokens, triton.cdiv(width, SUM_EXPERTS.columns)
    launch(sum_experts_kernel, grid, SUM_EXPERTS, out, rows, ids, routing, experts, top_k, width)
    return out
