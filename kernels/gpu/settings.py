"""Launch settings, as pure functions of the card and the model's sizes.

No tile depends on a length or a batch, so neither can cause a compilation.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import torch

MAX_SPLITS = 128
SPLIT_KEYS = 128  # the fewest keys worth a program; also what a program's start and merge are taken to cost


@dataclass(frozen=True)
class Card:
    capability: int
    processors: int
    shared_bytes: int  # the most that one program can have


A100 = Card(80, 108, 163 * 1024)
RTX_4090 = Card(89, 128, 99 * 1024)
H100 = Card(90, 132, 227 * 1024)
B200 = Card(100, 148, 227 * 1024)


@dataclass(frozen=True)
class Settings:
    """A program owns `rows` by `columns` of the output, and each turn of its loop takes `step` keys or inputs."""

    rows: int
    columns: int
    step: int = 1
    warps: int = 4
    stages: int = 1


def padded(width: int) -> int:
    """The least tile width that holds `width`: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (width - 1).bit_length())


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_width: int
    rope_width: int
    value_width: int
    expanded: bool  # each head has its own keys and values
    sparse: bool  # rows list their keys
    quantized: bool
    dtype: torch.dtype  # of the dots' operands

    @property
    def group(self) -> int:
        """Heads that read the same keys."""
        return 1 if self.expanded else self.heads


@cache
def for_attention(card: Card, shape: AttentionShape, decoding: bool) -> Settings:
    return Settings(16, padded(shape.value_width), 32, 8, 2)


@lru_cache(maxsize=4096)
def _splits(processors: int, programs: int, blocks: int) -> int:
    def time(splits: int) -> int:
        return -(-programs * splits // processors) * (-(-blocks // splits) + 1)

    return min(range(1, min(blocks, MAX_SPLITS) + 1), key=time, default=1)


def kv_splits(card: Card, programs: int, keys: int) -> int:
    """Among how many programs to share each row's keys: the least that gives the shortest run of waves."""
    return _splits(card.processors, programs, -(-keys // SPLIT_KEYS))


def for_rows(width: int) -> Settings:
    """For the kernels that stream whole rows: 16 elements a thread."""
    return Settings(rows=max(1, 2048 // padded(width)), columns=padded(width))


def for_experts(dtype: torch.dtype) -> Settings:
    if dtype == torch.float32:
        return Settings(rows=32, columns=64, step=16, stages=2)
    return Settings(rows=64, columns=128, step=64, stages=3)
