"""Converts a checkpoint's tensors to a module's codes and scales, one matrix at a time, and back for saving."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixpass import torch_private
from mixpass.errors import ConfigError
from mixpass.hf import transformers_private
from mixpass.hf.loading.checkpoint import DTYPES, Header, StoredWeight, mapped_reader
from mixpass.hf.packed.layout import on_huge_pages
from mixpass.hf.packed.modules import CODES, RAW_BITS, SCALES
from mixpass.kernels.weights import PLAIN, Packed, Weight, WeightFormat

WORD = 8  # the most weights that one stored number holds
NOT_SAVED = (
    "a model with offloaded experts cannot be saved, though its adapters can. Load it with offload_experts=False, and "
    'with device_map="auto" and an offload_folder if it does not fit'
)

Reader = Callable[[Header], Tensor]
Window = tuple[range, range]  # rows and columns of a plain matrix


@dataclass(frozen=True)
class Conversion:
    """How one parameter is made from the checkpoint's tensors."""

    sources: list[list[StoredWeight]]  # by part, such as gate and up, and then by expert
    shape: tuple[int, ...]  # of the plain parameter
    stored: WeightFormat  # the format of each source in the checkpoint
    packed: WeightFormat  # the format that each source is converted to
    held: WeightFormat  # the module's: `packed` with all parts, and smaller blocks where a shard would cut one

    @property
    def part_shape(self) -> tuple[int, int]:
        return self.shape[-2] // len(self.sources), self.shape[-1]

    def source(self, part: int, expert: int) -> StoredWeight:
        """One matrix, whether the checkpoint stores each expert apart or all in one tensor."""
        experts = self.sources[part]
        whole = experts[expert if len(experts) > 1 else 0]
        if len(whole.data.shape) == 2:
            return whole
        return StoredWeight(whole.name, whole.data.item(expert), whole.scales and whole.scales.item(expert))

    @property
    def headers(self) -> list[Header]:
        return [header for experts in self.sources for source in experts for header in source.headers]


def _cut(tensor: Tensor, window: Window, block: tuple[int, int]) -> Tensor:
    """The slice that covers `window`, of a tensor that has one element for each `block` of weights."""
    rows, columns = (slice(span.start // size, -(span.stop // -size)) for span, size in zip(window, block, strict=True))
    return tensor[rows, columns].contiguous()


def _matrix(read: Reader, conversion: Conversion, part: int, expert: int, window: Window, kernels: Any) -> Weight:
    """Reads a window of one source matrix, and converts it to the `packed` format."""
    source, stored, shape = conversion.source(part, expert), conversion.stored, tuple(map(len, window))
    data = read(source.data)
    weight: Weight
    if source.scales is None:
        weight = _cut(data, window, (1, 1))
    else:
        scales = read(source.scales).reshape(stored.scale_shape(*conversion.part_shape))
        scales = _cut(scales.view(RAW_BITS[scales.itemsize]), window, stored.block)
        codes = _cut(data.view(RAW_BITS[data.itemsize]), window, (1, data.itemsize * stored.per_byte))
        weight = Packed(codes.view(torch.uint8), scales, stored)
        if stored == conversion.packed and weight.shape == shape:
            return weight
        if weight.shape != shape:  # The last word of a row is padded, and may begin a block.
            columns = torch.arange(stored.scale_shape(*weight.shape)[1]).clamp(max=scales.shape[1] - 1)
            weight = weight._replace(scales=scales[:, columns])
        weight = kernels().dequantize(weight, torch.float32)[:, : shape[1]]
    return weight if conversion.packed == PLAIN else kernels().quantize(weight, conversion.packed)


def _with_blocks(scales: Tensor, old: WeightFormat, new: WeightFormat, shape: tuple[int, int]) -> Tensor:
    """Repeats or subsamples one part's scales for another block size, which divides or is a multiple of the old."""
    scales = scales.view(RAW_BITS[scales.itemsize])
    for dim, size, before, after in zip((-2, -1), shape, old.block, new.block, strict=True):
        if before != after:
            scales = scales.index_select(dim, torch.arange(0, size, after) // before)
    return scales


def matrix_parts(
    read: Reader, conversion: Conversion, expert: int, kernels: Any, window: Window | None = None
) -> list[tuple[Tensor, ...]]:
    """Each part of one matrix in the `held` format: its codes and scales, or its one plain tensor."""
    rows, columns = window = window or (range(conversion.part_shape[0]), range(conversion.part_shape[1]))
    parts = [_matrix(read, conversion, part, expert, window, kernels) for part in range(len(conversion.sources))]
    blocks = conversion.packed, conversion.held, (len(rows), len(columns))
    return [(each.codes, _with_blocks(each.scales, *blocks)) if isinstance(each, Packed) else (each,) for each in parts]


def _mapped(conversion: Conversion) -> Reader:
    read, whole = mapped_reader(conversion.headers), {header.key: header for header in conversion.headers}

    def own(header: Header) -> Tensor:
        stack = whole[header.key]
        return (
            read(header.key) if header == stack else read(header.key)[(header.offset - stack.offset) // header.nbytes]
        )

    return own


def _shard(parameter: Any) -> tuple[slice, ...]:
    """The part of a parameter that this rank holds."""
    if not hasattr(parameter, "placements"):
        return tuple(slice(0, size) for size in parameter.shape)
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Replicate, Shard) for placement in parameter.placements):
        raise ConfigError(f"packed weights can be sharded by rows, columns or experts, not as {parameter.placements}")
    sizes, starts = torch_private.compute_local_shape_and_global_offset(
        parameter.shape, parameter.device_mesh, parameter.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _window(conversion: Conversion, shard: tuple[slice, ...]) -> Window:
    """The rows and columns of each source that a shard needs: its own, rounded out to whole blocks."""
    per_byte, stored, packed = conversion.held.per_byte, conversion.stored, conversion.packed

    def rounded_out(start: int, stop: int, axis: int, least: int) -> range:
        size = conversion.part_shape[axis]
        # A stored scale that spans the axis serves any part of it, but a new scale depends on its whole block.
        blocks = [form.block[axis] for form in (stored, conversion.held) if form.codes and form.block[axis] < size]
        step = math.lcm(least, *blocks, 1 if packed in (stored, PLAIN) else packed.block[axis])
        return range(start // step * step, min(size, -(stop // -step) * step))

    rows = shard[-2] if len(conversion.sources) == 1 else slice(0, conversion.part_shape[0])
    columns = shard[-1].start * per_byte, shard[-1].stop * per_byte
    return rounded_out(rows.start, rows.stop, 0, 1), rounded_out(*columns, 1, WORD)


def _loaded(read: Reader, conversion: Conversion, parameters: list[Tensor], kernels: Any) -> list[Tensor]:
    """Reads this rank's shard of the codes and the scales, or of the one plain parameter."""
    results = [on_huge_pages(torch_private.local_part(each)) for each in parameters]
    shards = list(map(_shard, parameters))
    experts = shards[0][0] if len(conversion.shape) == 3 else slice(0, 1)
    rows, columns = window = _window(conversion, shards[0])
    corners = [(rows.start // a, columns.start // b) for a, b in ((1, conversion.held.per_byte), conversion.held.block)]
    for place, expert in enumerate(range(experts.start, experts.stop)):
        pieces = matrix_parts(read, conversion, expert, kernels, window)
        for result, shard, corner, own in zip(results, shards, corners, zip(*pieces, strict=True), strict=False):
            within = tuple(slice(span.start - at, span.stop - at) for span, at in zip(shard[-2:], corner, strict=True))
            (result[place] if result.ndim == 3 else result).copy_((torch.cat(own) if len(own) > 1 else own[0])[within])
    return results


def _saved(conversion: Conversion, suffix: str, tensor: Tensor, as_stored: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields the checkpoint's keys and tensors for codes or scales: in the original format, or compressed-tensors'."""
    for experts, part in zip(conversion.sources, tensor.chunk(len(conversion.sources), dim=-2), strict=True):
        if suffix == SCALES:
            part = _with_blocks(part, conversion.held, conversion.packed, conversion.part_shape)
        for source, own in zip(
            experts, part.reshape(len(experts), *experts[0].data.shape[:-2], *part.shape[-2:]), strict=True
        ):
            if suffix == SCALES and as_stored and source.scales:
                yield source.scales.name, own.view(DTYPES[source.scales.dtype]).reshape(source.scales.shape)
            elif suffix == SCALES:
                yield source.name + SCALES, own.view(conversion.packed.scale_dtype)
            elif as_stored and source.data.dtype != "I32":
                yield source.data.name, own.view(DTYPES[source.data.dtype])
            else:
                yield source.name + CODES, own.view(torch.int32)
                yield f"{source.name}_shape", torch.tensor(conversion.part_shape)


class _Converter(transformers_private.WeightConverter):
    """One converter for all parameters. It looks keys up in a table, where transformers' own match patterns."""

    PATTERN = "packed by mixpass"

    def __init__(self, targets: Mapping[str, str]) -> None:
        super().__init__(self.PATTERN, self.PATTERN, operations=[None], force_cpu=True)
        self.targets = targets

    def __deepcopy__(self, memo: Any) -> "_Converter":
        return self

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self.targets[key], self.PATTERN) if key in self.targets else (key, None)

    def was_used(self) -> bool:
        return True


class Packer(_Converter):
    """Reads packed parameters from the files itself: transformers would cast them, and hold a layer's experts."""

    offloaded: Mapping[str, int] = {}  # the keys of the weights that are not read now, by path

    def __init__(
        self, conversions: dict[str, Conversion], kernels: Callable[[], Any], as_stored: bool, offloaded: dict[str, int]
    ) -> None:
        self.conversions, self.kernels, self.as_stored, self.offloaded = conversions, kernels, as_stored, offloaded
        super().__init__(
            {
                header.name: path if conversion.held == PLAIN and path not in offloaded else path + CODES
                for path, conversion in conversions.items()
                for header in conversion.headers
            }
        )

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, target: str, model: Any, **_: Any) -> dict[str, Tensor]:
        path = target if target in self.conversions else target.removesuffix(CODES)
        conversion = self.conversions[path]
        if path in self.offloaded:
            numbers = torch.arange(conversion.shape[0], device="cpu")
            return {path + CODES: torch.full_like(numbers, self.offloaded[path]), path + SCALES: numbers}
        names = [path] if conversion.held == PLAIN else [path + CODES, path + SCALES]
        parameters = list(map(model.get_parameter, names))
        loaded = _loaded(_mapped(conversion), conversion, parameters, self.kernels)
        return dict(zip(names, loaded, strict=True))

    def reverse_transform(self) -> "Unpacker":
        if self.offloaded:
            raise ConfigError(NOT_SAVED)
        return Unpacker(self.conversions, self.as_stored)


class Unpacker(_Converter):
    def __init__(self, conversions: dict[str, Conversion], as_stored: bool) -> None:
        self.conversions, self.as_stored, self.waiting = conversions, as_stored, dict[str, Tensor]()
        super().__init__({path + suffix: path + suffix for path in conversions for suffix in (CODES, SCALES)})

    def add_tensor(self, target: str, key: str, pattern: str, tensor: Tensor) -> None:
        self.waiting[target] = tensor

    def convert(self, target: str, **_: Any) -> dict[str, Tensor]:
        suffix = CODES if target.endswith(CODES) else SCALES
        saved = _saved(self.conversions[target.removesuffix(suffix)], suffix, self.waiting.pop(target), self.as_stored)
        return {key: tensor.contiguous() for key, tensor in saved}
