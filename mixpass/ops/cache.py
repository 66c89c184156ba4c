"""What each of a program's caches holds, and how it is stored."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout, Layout
from mixpass.ops.addressing import Space


@dataclass(frozen=True)
class CacheSpec:
    rank: int
    rope: int
    dtype: torch.dtype  # of what is written
    space: Space
    tail: int = 0  # last columns of the latent that carry rope, where there is no separate rope key
    quantizable: bool = True
    device: torch.device | None = None  # of the layers that use it; None until they are placed

    def layout(self, quantized: bool, page_size: int) -> Layout:
        if not (quantized and self.quantizable):
            return CacheLayout(self.rank, self.rope, self.dtype)
        return CompactLayout(self.rank, self.tail, page_size) if self.tail else CacheLayout(self.rank, self.rope, FP8)


def layout_of(cache: Tensor, rank: int, rope: int, tail: int = 0) -> Layout:
    """The layout with which `cache` was allocated."""
    return _layout(cache.dtype, cache.shape[1], rank, rope, tail)


@functools.cache
def _layout(dtype: torch.dtype, width: int, rank: int, rope: int, tail: int) -> Layout:
    if dtype != torch.uint8:
        return CacheLayout(rank, rope, dtype)
    if not tail:
        return CacheLayout(rank, rope, FP8)
    return CompactLayout(rank, tail, width // CompactLayout(rank, tail, 1).bytes_per_token)
