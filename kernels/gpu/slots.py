"""Where a token's slot is, and where a slot lies in the cache."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.layout import CompactLayout, Layout


def cache_stride(cache: Tensor, layout: Layout) -> int:
    """Refuses a cache of another layout, which a kernel would misread in silence."""
    dtype, row = _row_of(layout)
    if (cache.dtype, cache.shape[1:], cache.stride(-1)) != (dtype, row, 1):
        raise ValueError(f"a {cache.dtype} tensor of shape {list(cache.shape)} is not a cache of {layout}")
    return cache.stride(0)


@functools.cache
def _row_of(layout: Layout) -> tuple[torch.dtype, torch.Size]:
    empty = layout.allocate(0, "meta")
    return empty.dtype, empty.shape[1:]


@triton.constexpr_function
def is_compact(layout: Layout) -> bool:
    return isinstance(layout, CompactLayout)


@triton.jit
def _page(places: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return (places.to(tl.uint32) // tl.cast(page_size, tl.uint32)).to(tl.int32)  # unsigned takes fewer instructions


@triton.jit
def find_slots(pages: tl.tensor, page_size: tl.tensor, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    """`pages` is one request's row of the page table."""
    page = _page(positions, page_size)
    return (tl.load(pages + page, present, other=0) - page) * page_size + positions


@triton.jit
def slot_starts(
    cache: tl.tensor, stride: tl.tensor, slots: tl.tensor, layout: tl.constexpr, latents: tl.tensor = 0
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the data of one of each slot's `latents` and, if it has any, to its scales."""
    if is_compact(layout):
        page = _page(slots, layout.page_size)
        pages, places = cache + page.to(tl.int64) * stride, slots - page * layout.page_size
        starts = pages + places * layout.data_bytes
        scale_starts = pages + (layout.page_size * layout.data_bytes + places * layout.scale_bytes)
    else:
        rows = slots.to(tl.int64)
        if layout.latents > 1:
            rows = rows * layout.latents + latents
        starts = cache + rows * stride
        scale_starts = starts + layout.scale_offset
    return starts, scale_starts
