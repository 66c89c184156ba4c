"""Joins the outputs that decode's programs found for their shares of the keys."""

import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu import settings
from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.numerics import cast
from mixpass.kernels.gpu.tiles import load_rows


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    splits: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    every = tl.arange(0, settings.MAX_SPLITS)
    every_lse = tl.load(part_lse + row * splits + every, every < splits, other=-float("inf"))
    peak = tl.maximum(tl.max(every_lse), -3e38)
    total = tl.sum(tl.exp(every_lse - peak))
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    sums = tl.full((tile.rows, tile.columns), 0, tl.float32)
    for start in range(0, splits, tile.rows):
        some = start + tl.arange(0, tile.rows)
        weights = tl.exp(tl.load(part_lse + row * splits + some, some < splits, other=-float("inf")) - peak)
        # A split with no keys wrote no output.
        sums += weights[:, None] * load_rows(parts + (row * splits + some) * width, weights != 0, width)
    columns = tl.arange(0, tile.columns)
    tl.store(out + row * width + columns, cast(tl.sum(sums, axis=0) / total, out.dtype.element_ty), columns < width)
    tl.store(lse + row, tl.where(empty, -float("inf"), peak + tl.log(total)))


def merge(out: Tensor, parts: Tensor, part_lse: Tensor) -> Tensor:
    """Fills out [T, H, width] from parts [T, H, splits, width] and part_lse [T, H, splits]; returns lse [T, H]."""
    tokens, heads, splits, width = parts.shape
    lse = part_lse.new_empty(tokens, heads)
    launch(merge_kernel, (tokens * heads,), settings.for_rows(width), out, lse, parts, part_lse, splits, width)
    return lse
