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
    latents: int = 1

    def layout(self, quantized: bool, page_size: int) -> Layout:
        if not (quantized and self.quantizable):
            return CacheLayout(self.rank, self.rope, self.dtype, self.latents)
        if self.tail:
            return CompactLayout(self.rank, self.tail, page_size)
        return CacheLayout(self.rank, self.rope, FP8, self.latents)


def layout_of(cache: Tensor, rank: int, rope: int, tail: int = 0, latents: int = 1) -> Layout:
    """The layout with which `cache` was allocated."""
    return _layout(cache.dtype, cache.shape[1], rank, rope, tail, latents)


@functools.cache
def _layout(dtype: torch.dtype, width: int, rank: int, rope: int, tail: int, latents: int) -> Layout:
    if dtype != torch.uint8:
        return CacheLayout(rank, rope, dtype, latents)
    if not tail:
        return CacheLayout(rank, rope, FP8, latents)
    return CompactLayout(rank, tail, width // CompactLayout(rank, tail, 1).bytes_per_token)
