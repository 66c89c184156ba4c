"""Groups rows by expert in one launch. Each expert's program counts and lists its own rows, so nothing is sorted."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.settings import GROUP_ROWS


class Routes(NamedTuple):
    """Expert `e` has rows `order[bounds[e]:bounds[e + 1]]`, in ascending order. The rest of `order` is not written."""

    order: Any
    bounds: Any


@triton.jit
def _experts_of(ids: tl.tensor, rows: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """`experts` for a row that has none, and one more past the last row."""
    chosen = tl.load(ids + rows, rows < count, other=-1)
    return tl.where(rows < count, tl.where((chosen >= 0) & (chosen < experts), chosen, experts), experts + 1)


@triton.jit(do_not_specialize=["ids", "count", "experts"])
def group_rows_kernel(
    order: tl.tensor, bounds: tl.tensor, ids: tl.tensor, count: tl.tensor, experts: tl.tensor, tile: tl.constexpr
) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, tile.step)
    earlier = tl.full((tile.step,), 0, tl.int32)
    for first in range(0, count, tile.step):
        earlier += (_experts_of(ids, first + lanes, count, experts) < expert).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(bounds + expert, end)
    for first in range(0, count, tile.step):
        own = _experts_of(ids, first + lanes, count, experts) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), axis=0) - 1, first + lanes, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(bounds + expert + 1, end, expert == tl.num_programs(0) - 1)


def group_rows(ids: Tensor, experts: int, strays: bool = False) -> Routes:
    """Row `r` belongs to the expert `ids.flatten()[r]`. With `strays`, one more list has the rows of no expert."""
    order, bounds = (ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), experts + strays + 1))
    launch(group_rows_kernel, (experts + strays,), GROUP_ROWS, order, bounds, ids.contiguous(), ids.numel(), experts)
    return Routes(order, bounds)
