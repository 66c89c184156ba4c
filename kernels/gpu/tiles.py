"""Loads and stores of row tiles, whose widths need be no power of two."""

import triton
import triton.language as tl

from mixpass.kernels.gpu import settings
from mixpass.kernels.gpu.launch import Strided
from mixpass.kernels.gpu.numerics import cast

padded = triton.constexpr_function(settings.padded)


@triton.jit
def within(places: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """`places < count` for one tile of a row. It compiles to nothing if the tiles divide the row."""
    return (places < count) | (count // places.shape[0] * places.shape[0] == count)


@triton.jit
def row_starts(tensor: Strided, rows: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tensor.data + (rows.to(tl.int64) * tensor.row_stride + tl.cast(heads, tl.int64) * tensor.head_stride)


@triton.jit
def load_rows(starts: tl.tensor, valid: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """[rows, padded width]. Padding and invalid rows are zero, and their memory is not touched."""
    columns = tl.arange(0, padded(width))[None, :]
    return tl.load(starts[:, None] + columns, valid[:, None] & (columns < width), other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, valid: tl.tensor, width: tl.constexpr, tile: tl.tensor) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + columns, cast(tile, starts.dtype.element_ty), valid[:, None] & (columns < width))
