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


@triton.jit(do_not_specialize=["ids", "count"])
def group_rows_kernel(
    order: tl.tensor, bounds: tl.tensor, ids: tl.tensor, count: tl.tensor, tile: tl.constexpr
) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, tile.step)
    earlier = tl.full((tile.step,), 0, tl.int32)
    for first in range(0, count, tile.step):
        chosen = tl.load(ids + first + lanes, first + lanes < count, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(bounds + expert, end)
    for first in range(0, count, tile.step):
        own = tl.load(ids + first + lanes, first + lanes < count, other=-1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), axis=0) - 1, first + lanes, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(bounds + expert + 1, end, expert == tl.num_programs(0) - 1)


def group_rows(ids: Tensor, experts: int) -> Routes:
    """Row `r` belongs to the expert `ids.flatten()[r]`, or to none if that is outside [0, experts)."""
    order, bounds = (ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), experts + 1))
    launch(group_rows_kernel, (experts,), GROUP_ROWS, order, bounds, ids.contiguous(), ids.numel())
    return Routes(order, bounds)
