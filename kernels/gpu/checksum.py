"""A checksum from one read of a tensor's words. Sums of integers are exact, so the programs' order does not matter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.settings import CHECKSUM
from mixpass.kernels.interface import HASH_FACTORS


@triton.jit
def checksum_kernel(
    total: tl.tensor, words: tl.tensor, count: tl.tensor, factors: tl.constexpr, tile: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * tile.columns + tl.arange(0, tile.columns)
    hashes = places.to(tl.uint32) * factors[0] ^ tl.load(words + places, places < count).to(tl.uint32)
    hashes = (hashes ^ hashes >> 16) * factors[1]
    hashes = (hashes ^ hashes >> 16) * factors[2]
    tl.atomic_add(total, tl.sum(tl.where(places < count, hashes, 0).to(tl.int64)), sem="relaxed")


def checksum(words: Tensor) -> Tensor:
    total, programs = words.new_zeros((), dtype=torch.int64), triton.cdiv(len(words), CHECKSUM.columns)
    launch(checksum_kernel, (programs,), CHECKSUM, total, words.contiguous(), len(words), HASH_FACTORS)
    return total
