"""Launch settings, as pure functions of the GPU and the model's sizes.

No length or batch can cause a compilation. A linear layer has two tiles and compiles both at once, and no other tile
depends on either.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import torch

from mixpass.kernels.layout import FP8, CompactLayout, Layout
from mixpass.kernels.weights import WeightFormat

MAX_INDEXER_ROWS = 64
FEW_ROWS = 32  # With more rows for each expert, on average, a linear layer takes its large tile.
MAX_INPUT_SPLITS = 16
MAX_SPLITS = 128
SPLIT_KEYS = 128  # the fewest keys worth a program; also what a program's start and merge are taken to cost
LONG_SHARE = 4096  # keys; with more, one long request among short ones would keep the GPU waiting for its program
MOST_WAVES = 32  # that splitting for that reason may lead to, which bounds the memory for partial results


@dataclass(frozen=True)
class GPU:
    capability: int
    processors: int
    shared_bytes: int  # the most that one program can have


A100 = GPU(80, 108, 163 * 1024)
RTX_4090 = GPU(89, 128, 99 * 1024)
H100 = GPU(90, 132, 227 * 1024)
B200 = GPU(100, 148, 227 * 1024)
RTX_5090 = GPU(120, 170, 99 * 1024)
TARGETS = {gpu.capability: gpu for gpu in (A100, RTX_4090, H100, B200, RTX_5090)}


@dataclass(frozen=True)
class LaunchSettings:
    """A program owns `rows` by `columns` of the output, and each iteration of its loop takes `step` keys or inputs."""

    rows: int
    columns: int
    step: int = 1
    warps: int = 4
    stages: int = 1
    unchained: bool = False  # attention's two matmuls get layouts of their own: see `attention.attend`
    resident: int = 1  # programs that an SM holds at once
    fused: bool = True  # a multiplication and an addition may share one rounding


def padded(width: int) -> int:
    """The least tile width that holds `width`: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (width - 1).bit_length())


@dataclass(frozen=True)
class AttentionShape:
    group: int  # heads that read the same keys
    key_width: int  # 0 if the latent is only the value
    rope_width: int
    value_width: int
    expanded: bool  # each head has its own keys and values
    sparse: bool  # rows list their keys
    stored: torch.dtype  # of the keys in memory
    dtype: torch.dtype  # of the dots' operands
    layout: Layout | None = None  # of the cache, if the keys are read there
    latents: int = 1
    lists: int = 1  # of keys, for each sparse row: one, or one for each latent
    softcap: float = 0.0

    @property
    def paged(self) -> bool:
        return self.layout is not None

    @property
    def narrow(self) -> bool:
        """Whether the output of a full tile, 128 rows if expanded and else 64, leaves most registers free."""
        return self.value_width <= (128 if self.expanded else 256)


def _shared_bytes(gpu: GPU, shape: AttentionShape, rows: int, step: int, ahead: int) -> int:
    """An upper estimate, with `ahead` tiles of keys loading while one is in use."""
    bf16_part = shape.layout.tail if isinstance(shape.layout, CompactLayout) else shape.rope_width
    key, rope, size = padded(shape.key_width), padded(bf16_part), shape.dtype.itemsize
    key_and_value = shape.expanded * key + padded(shape.value_width)
    loaded = key_and_value * shape.stored.itemsize + rope * max(2, shape.stored.itemsize)
    if shape.stored != shape.dtype:
        keys = ahead * loaded + (key_and_value + rope) * size
    elif _warpgroups(gpu, rows):  # their dots are asynchronous, and hold on to a tile or two
        keys = (ahead + 1 + (gpu.capability >= 100 and not shape.expanded)) * loaded
    else:
        keys = max(ahead, 1) * loaded
    weights = 0 if shape.expanded else rows * step * size
    return rows * (key + rope) * size + step * keys + weights + 3 * 1024


def _warpgroups(gpu: GPU, rows: int) -> bool:
    """Whether the dots become wgmma or tcgen05, and not mma."""
    return 90 <= gpu.capability < 120 and rows >= 64


def _candidates(gpu: GPU, shape: AttentionShape) -> Iterator[tuple[int, int, int]]:
    """Rows, keys in a step and tiles loaded ahead, best first. Larger ones spill registers.

    Triton starts a tile's copy at the end of an iteration, so loads overlap the arithmetic only from two tiles ahead.
    """
    many_rows = shape.group > 16 or not (shape.paged or shape.sparse)
    if shape.dtype == torch.float32:  # no tensor core computes in fp32
        yield 32 if shape.expanded else 16, 16, 0
    elif shape.expanded:
        if shape.narrow and _warpgroups(gpu, 128):
            yield 128, 64, 2
        if shape.narrow or gpu.capability == 90:
            yield 128, 32, 2
        yield from [(128, 16, 2), (64, 16, 2)]
    else:
        if many_rows and _warpgroups(gpu, 64):
            if shape.narrow:
                yield 64, 64, 2
            if shape.narrow or (gpu.capability == 90 and shape.stored in (shape.dtype, FP8)):
                yield 64, 32, 2
            elif gpu.capability == 90 or (shape.stored == shape.dtype and not shape.paged):
                yield 64, 16, 2
        elif many_rows and shape.narrow:
            yield 32, 64, 2
        if (
            shape.value_width > 512 and shape.stored == FP8
        ):  # Beside loads in flight, such a tile's dequantization spills.
            yield from [(16, 64, 0), (16, 32, 0)] if shape.dtype == torch.bfloat16 else [(16, 32, 0)]
        else:
            yield from [(16, 64, 2), (16, 32, 2), (16, 32, 1), (16, 16, 1)]
    yield 16, 16, 0


def _settings(gpu: GPU, shape: AttentionShape, rows: int, step: int, ahead: int, warps: int = 8) -> LaunchSettings:
    loads_in_a_chain = 2 if shape.paged or shape.sparse else 1  # each has its own stages: the slots, then the keys
    unchained = _warpgroups(gpu, rows) or (shape.expanded and shape.value_width > 64)  # chained, it spills
    # An SM has registers for 8 such warps.
    resident = min(8 // warps, gpu.shared_bytes // _shared_bytes(gpu, shape, rows, step, ahead))
    stages = 1 + ahead * loads_in_a_chain
    return LaunchSettings(rows, padded(shape.value_width), step, warps, stages, unchained, resident)


@cache
def for_attention(gpu: GPU, shape: AttentionShape) -> LaunchSettings:
    """The best candidate that fits the GPU's shared memory."""
    for candidate in _candidates(gpu, shape):
        if (tile := _settings(gpu, shape, *candidate)).resident:
            return tile
    raise ValueError(f"no attention tile for {shape} fits the GPU's {gpu.shared_bytes} bytes of shared memory")


def rivals(gpu: GPU, shape: AttentionShape) -> list[LaunchSettings]:
    """The chosen tile, then the alternatives that might be faster. `benchmarks/gpu.py` times them."""
    chosen = for_attention(gpu, shape)
    rows, step = chosen.rows, chosen.step
    trials = [(rows, step, 3, 8), (rows, 2 * step, 1, 8)]  # deeper loads; half the barriers and reads of the queries
    if rows == 16:  # two programs on an SM, so that one dequantises while the other multiplies
        trials += [(rows, 32, 2, 4), (rows, 16, 3, 4)]
    if shape.expanded:
        trials += [(rows // 2, step, 1, 4)]
    tiles = (_settings(gpu, shape, *trial) for trial in trials)
    return list(dict.fromkeys([chosen, *(tile for tile in tiles if tile.resident)]))


@lru_cache(maxsize=4096)
def _splits(processors: int, programs: int, blocks: int) -> int:
    def time(splits: int) -> int:
        return -(-programs * splits // processors) * (-(-blocks // splits) + 1)

    most = min(blocks, MAX_SPLITS)
    least = min(most, -(-blocks * SPLIT_KEYS // LONG_SHARE), MOST_WAVES * processors // max(1, programs))
    return min(range(max(1, least), most + 1), key=time, default=1)


def kv_splits(gpu: GPU, programs: int, keys: int, resident: int = 1) -> int:
    """The split-KV factor: the fewest programs for each row that give the shortest run of waves."""
    return _splits(gpu.processors * resident, programs, -(-keys // SPLIT_KEYS))


def for_rows(width: int) -> LaunchSettings:
    """For the kernels that stream whole rows: 16 elements a thread."""
    return LaunchSettings(rows=max(1, 2048 // padded(width)), columns=padded(width))


def for_indexer(gpu: GPU, heads: int, keys: torch.dtype, query: torch.dtype) -> LaunchSettings:
    """A program holds `columns` keys, and each iteration scores them against `rows` of a token's heads."""
    if query == torch.float32 and keys != torch.bfloat16:  # no tensor core computes this
        return LaunchSettings(rows=16, columns=16, warps=8)
    most = 64 if query == keys or _warpgroups(gpu, 128) else 16  # mma holds a split query's pieces in registers
    return LaunchSettings(rows=min(padded(heads), most), columns=128, warps=8, stages=3)


def indexer_rows(gpu: GPU, rows: int, blocks: int) -> int:
    """How many rows share a program's keys: as many as leave each SM a few programs."""
    return max(1, min(MAX_INDEXER_ROWS, rows * blocks // (4 * gpu.processors)))


@dataclass(frozen=True)
class WeightShape:
    experts: int  # 1 for a dense weight
    outputs: int
    inputs: int
    strides: tuple[int, ...]  # of the stored tensor [experts, outputs, inputs / format.per_byte]
    format: WeightFormat

    @property
    def group(self) -> int:
        """The greatest power of two such that aligned groups of so many inputs cross no edge of a block."""
        common = math.gcd(min(self.format.block[1], self.inputs), self.inputs)
        return common & -common


@cache
def for_linear(
    gpu: GPU, shape: WeightShape, dtype: torch.dtype, gated: bool = False
) -> tuple[LaunchSettings, LaunchSettings]:
    """The tiles for few rows and for many."""
    packed = shape.format.codes is not None
    # No tensor core computes in fp32, and a scale for every few weights would fill a larger tile's registers.
    if dtype == torch.float32 or (packed and shape.group < 32):
        small = LaunchSettings(rows=32, columns=64, step=32, warps=8, stages=2)
        return small, small
    # Two warps keep to mma, whose threads read whole words of codes. For wgmma they read a byte or two at a time.
    resident = min(4, gpu.shared_bytes // (40 * 1024))
    few = LaunchSettings(rows=16, columns=64, step=128 if packed else 64, warps=2, stages=4, resident=resident)
    if gated and _warpgroups(gpu, 128) and gpu.capability >= 100:  # With 4 warps, pairing gate and up spills.
        return few, LaunchSettings(rows=128, columns=128, step=64, warps=8, stages=3)
    # Two programs share an SM, so that one dequantizes while the other multiplies.
    step, stages = (64, 3) if _warpgroups(gpu, 128) else (32, 4)
    return few, LaunchSettings(rows=128, columns=128, step=step, warps=4, stages=stages, resident=2)


def input_splits(gpu: GPU, tile: LaunchSettings, programs: int, inputs: int) -> int:
    """The split-K factor: as many programs for each tile as the GPU has room for, each of two K-iterations or more."""
    room = gpu.processors * tile.resident // max(1, programs)
    return max(1, min(room, inputs // (2 * tile.step), MAX_INPUT_SPLITS))


# Plain weights that share a launch are small. Narrow tiles spread them over the SMs without a second launch for a sum.
JOINED_PLAIN = LaunchSettings(rows=16, columns=16, step=256, warps=2, stages=4)
ROUTER = LaunchSettings(rows=1, columns=1, warps=1)
SUM_PARTS = LaunchSettings(rows=1, columns=256, step=MAX_INPUT_SPLITS)
GROUP_ROWS = LaunchSettings(rows=1, columns=1, step=1024)
SUM_EXPERTS = LaunchSettings(rows=1, columns=1024)
DEQUANTIZE = LaunchSettings(rows=1, columns=16, step=256)
CHECKSUM = LaunchSettings(rows=1, columns=8192, warps=8)
