"""How a weight is stored. Every backend reads these descriptions, and `CODES` is the one table of their traits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Code(NamedTuple):
    """Code `c` stands for `values[c]` times its block's scale. Of two codes in a byte, the low half comes first."""

    bits: int
    values: tuple[float, ...]


# The names are vLLM's: "b8" means that 8 is subtracted. The C++ kernels number the codes in this order.
CODES = {
    "uint4b8": Code(4, tuple(range(-8, 8))),
    "e2m1": Code(4, (*E2M1, *(-value for value in E2M1))),
    "uint8b128": Code(8, tuple(range(-128, 128))),
    "int8": Code(8, (*range(128), *range(-128, 0))),
    "e4m3": Code(8, tuple(torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).tolist())),
}
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)

GROUP = 32  # inputs that share a scale in what `quantize` makes
# `quantize` tries scales that send a group's peak this far past the least code, and keeps the one with the least error.
PEAK_OFFSETS = (0.0, -0.5, 0.5)


@dataclass(frozen=True)
class WeightFormat:
    """Describes a weight [..., out, in]. With no `codes` it is plain: a float tensor with no scales.

    One scale serves each `block` of outputs by inputs, and the last blocks may be cut short. The outputs are `parts`
    equal parts, such as an expert's gate and up projections, and each part begins a new block.
    """

    codes: str | None = None
    block: tuple[int, int] = (1, GROUP)
    scale_dtype: torch.dtype = torch.float32
    parts: int = 1

    def __post_init__(self) -> None:
        if self.codes not in (None, *CODES) or self.scale_dtype not in SCALE_DTYPES or min(*self.block, self.parts) < 1:
            raise ValueError(f"there is no such weight format: {self!r}")

    def __str__(self) -> str:
        """The format as text, which is how ops take it: an op's schema cannot hold a dataclass."""
        if self.codes is None:
            return "plain"
        return f"{self.codes} {self.block[0]}x{self.block[1]} {str(self.scale_dtype).partition('.')[2]} {self.parts}"

    @staticmethod
    @functools.cache
    def parse(text: str) -> "WeightFormat":
        if text == "plain":
            return PLAIN
        codes, block, scale_dtype, parts = text.split()
        height, width = map(int, block.split("x"))
        return WeightFormat(codes, (height, width), getattr(torch, scale_dtype), int(parts))

    @property
    def per_byte(self) -> int:
        """How many weights an element of the stored tensor holds."""
        return 8 // CODES[self.codes].bits if self.codes else 1

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.parts * -(outputs // self.parts // -self.block[0]), -(inputs // -self.block[1])


PLAIN = WeightFormat()

TILE_ROWS = 16
# Interleaved codes have a dtype and a shape of their own, so that no copy can mistake one layout for the other.
INTERLEAVED = torch.int16


def _transpose_tiles(source: Tensor, target: Tensor, to_interleaved: bool) -> None:
    whole = source.shape[-2] // TILE_ROWS * TILE_ROWS
    before, after = (each[..., :whole, :].unflatten(-2, (-1, TILE_ROWS)) for each in (source, target))
    across = before.mT.shape
    after.view(across).copy_(before.mT) if to_interleaved else after.copy_(before.view(across).mT)
    target[..., whole:, :] = source[..., whole:, :]


class Packed(NamedTuple):
    """A weight [..., out, in] as codes and scales, both contiguous.

    Kernels read their bytes as `format` says, so each may have any dtype of the right size. Integer dtypes keep them
    safe from a model's `.to(dtype)`.

    Codes of dtype INTERLEAVED hold each whole tile of TILE_ROWS rows transposed: the first four bytes of each row, then
    the next four. Their scales are transposed likewise. A CPU's vector then has one output in each lane.
    """

    codes: Tensor  # [..., out, in / format.per_byte], of one byte each, or half as many if interleaved
    scales: Tensor  # [..., *format.scale_shape(out, in)]
    format: WeightFormat

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.codes.itemsize * self.format.per_byte

    @property
    def interleaved(self) -> bool:
        return self.codes.dtype == INTERLEAVED

    @property
    def can_interleave(self) -> bool:
        *_, outputs, inputs = self.shape
        height, width = self.format.block
        whole_groups = inputs > 0 and inputs % GROUP == 0 and (width % GROUP == 0 or width >= inputs)
        integers = self.format.codes != "e4m3" and (self.interleaved or self.codes.itemsize == 1)
        return integers and height == 1 and whole_groups and outputs >= TILE_ROWS

    def in_other_layout(self, empty_like: Callable[[Tensor], Tensor] = torch.empty_like) -> "Packed":
        """A copy that is interleaved if this one is not, and the other way round."""
        codes, scales = empty_like(self.codes), empty_like(self.scales)
        _transpose_tiles(self.codes.view(torch.int32), codes.view(torch.int32), not self.interleaved)
        _transpose_tiles(self.scales, scales, not self.interleaved)
        return Packed(codes.view(torch.uint8 if self.interleaved else INTERLEAVED), scales, self.format)

    def row_major(self) -> "Packed":
        return self.in_other_layout() if self.interleaved else self

    def expert(self, number: int) -> "Packed":
        return Packed(self.codes[number], self.scales[number], self.format)

    def check(self) -> None:
        """Raises ValueError unless the tensors are as described."""
        *stack, outputs, inputs = self.shape
        expected = *stack, *self.format.scale_shape(outputs, inputs)
        sizes = 1 if self.interleaved else self.codes.itemsize, self.scales.itemsize, outputs % self.format.parts
        if self.scales.shape != expected or sizes != (1, self.format.scale_dtype.itemsize, 0):
            raise ValueError(
                f"a weight {list(self.shape)} in {self.format} needs bytes and scales {list(expected)}, not "
                f"{self.codes.dtype} and {self.scales.dtype} {list(self.scales.shape)}"
            )


Weight = Tensor | Packed
