"""How one token's latent and rope key lie in the cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_GROUP = 128
# A floor for the scales: it keeps an all-zero group finite, and dequantised values out of bf16's subnormals.
MIN_SCALE_EXPONENT = -100


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


@dataclass(frozen=True)
class CacheLayout:
    """A cache is one 2-D tensor with a row for each slot; slot `page * page_size + i` is token `i` of that page.

    With `dtype` FP8 a row is bytes: `rank` e4m3 values, an fp32 scale for each 128 of them, and `rope` bf16 values.
    Each part starts on a 16-byte boundary, so rank 512 with rope 64 is FlashMLA's 656-byte format. A scale is the
    least power of two that brings its group within +-448. Dequantising to bf16 is then exact, and the decode and
    prefill paths see the very same keys.

    With any other `dtype` a row is the latent, then the rope key, in that type.
    """

    rank: int
    rope: int
    dtype: torch.dtype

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
    def bytes_per_token(self) -> int:
        if self.quantized:
            return self.rope_offset + _aligned(2 * self.rope)
        return (self.rank + self.rope) * self.dtype.itemsize

    @property
    def workspace_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.quantized else self.dtype

    def allocate(self, slots: int, device: torch.device | str) -> Tensor:
        """Uninitialised, so that a CPU commits memory only for the pages in use."""
        dtype = torch.uint8 if self.quantized else self.dtype
        return torch.empty(slots, self.bytes_per_token // dtype.itemsize, dtype=dtype, device=device)
