"""The memory layout of a token's latent and rope key in the KV cache."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_GROUP = 128
SCALE_SIXTEENTHS = range(9, 17)  # the significands that a scale may have
ERROR_STEPS = 64  # rounding errors are summed as whole 1/64ths, so that every backend picks the same scale
COMPACT_SCALE_GROUP = 64
# A floor for the scales: it keeps an all-zero group finite, and dequantised values out of bf16's subnormals.
MIN_SCALE_EXPONENT = -100


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


def _uncommitted(rows: int, width: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An empty tensor that commits CPU memory only as it is used. `torch.empty` fills it in deterministic mode."""
    if torch.device(device).type != "cpu":
        return torch.empty(rows, width, dtype=dtype, device=device)
    storage = torch.UntypedStorage(rows * width * dtype.itemsize, device="cpu")
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (rows, width), (width, 1))


@dataclass(frozen=True)
class CacheLayout:
    """A cache is one 2-D tensor with `latents` consecutive rows for each slot. Slot `page * page_size + i` is token `i`
    of that page.

    With `dtype` FP8 a row is bytes: `rank` e4m3 values, an fp32 scale for each 128 of them, and `rope` bf16 values.
    Each part starts on a 16-byte boundary, so rank 512 with rope 64 takes 656 bytes, as in FlashMLA on Hopper. A scale
    has four significant bits, as e4m3 has, so dequantising to bf16 is exact and the decode and prefill paths see the
    very same keys. Of the eight such scales that just bring a group within +-448, the one with the least squared error
    is taken. That is as accurate as the inexact `peak / 448`; a power of two alone costs 15 to 40% more KL.

    With any other `dtype` a row is the latent, then the rope key, in that type.

    Ordinary attention has a row for each KV head, with the value as its latent and the whole key as its rope key. So
    its keys are never rounded to fp8, which their outlier channels would not survive.
    """

    rank: int
    rope: int
    dtype: torch.dtype
    latents: int = 1

    @property
    def quantized(self) -> bool:
        return self.dtype == FP8

    @property
    def groups(self) -> int:
        return -(-self.rank // SCALE_GROUP)

    @property
    def scale_offset(self) -> int:
        return _aligned(self.rank)

    @property
    def rope_offset(self) -> int:
        return self.scale_offset + _aligned(4 * self.groups)

    @property
    def row_bytes(self) -> int:
        if self.quantized:
            return self.rope_offset + _aligned(2 * self.rope)
        return (self.rank + self.rope) * self.dtype.itemsize

    @property
    def bytes_per_token(self) -> int:
        return self.latents * self.row_bytes

    @property
    def workspace_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.quantized else self.dtype

    def allocate(self, slots: int, device: torch.device | str) -> Tensor:
        dtype = torch.uint8 if self.quantized else self.dtype
        return _uncommitted(slots * self.latents, self.row_bytes // dtype.itemsize, dtype, device)


@dataclass(frozen=True)
class CompactLayout:
    """DeepSeek-V4's fp8 format, for a latent whose last `tail` columns carry rope. There is no separate rope key.

    The cache is bytes, with a row for each `page_size` slots. A row holds each slot's data, then each slot's scales.
    The data are `rank - tail` e4m3 values and then `tail` bf16 values, each part from a 16-byte boundary. The scales
    are a ue8m0 byte for each 64 of the e4m3 values, padded to 8 bytes: 127 plus the exponent of the least power of two
    that brings the group within +-448, or 255, which reads as NaN, if the group is not finite. Rank 512 with a tail of
    64 takes 584 bytes, as in FlashMLA on Hopper.

    `page_size` is how slots are stored; it need not be the page size by which a page table addresses them.
    """

    rank: int
    tail: int
    page_size: int

    rope: ClassVar[int] = 0
    latents: ClassVar[int] = 1
    dtype: ClassVar[torch.dtype] = FP8
    quantized: ClassVar[bool] = True
    workspace_dtype: ClassVar[torch.dtype] = torch.bfloat16

    @property
    def groups(self) -> int:
        return -(-(self.rank - self.tail) // COMPACT_SCALE_GROUP)

    @property
    def tail_offset(self) -> int:
        return _aligned(self.rank - self.tail)

    @property
    def data_bytes(self) -> int:
        return self.tail_offset + _aligned(2 * self.tail)

    @property
    def scale_bytes(self) -> int:
        return -(-self.groups // 8) * 8

    @property
    def bytes_per_token(self) -> int:
        return self.data_bytes + self.scale_bytes

    def allocate(self, slots: int, device: torch.device | str) -> Tensor:
        row = _aligned(self.page_size * self.bytes_per_token)
        return _uncommitted(-(-slots // self.page_size), row, torch.uint8, device)


Layout = CacheLayout | CompactLayout
