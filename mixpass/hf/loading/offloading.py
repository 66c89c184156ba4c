"""`offload_experts`: decides where the experts go, reads them from the checkpoint, and sizes their caches."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int
from torch import Tensor

from mixpass.errors import ConfigError, warn_caller
from mixpass.hf.loading.checkpoint import Header
from mixpass.hf.loading.conversion import Conversion, matrix_parts
from mixpass.hf.loading.files import TensorReader
from mixpass.hf.loading.footprint import free_bytes
from mixpass.hf.packed.layout import on_huge_pages, wants_interleaving
from mixpass.hf.packed.modules import CODES, RAW_BITS
from mixpass.hf.placement import execution_devices
from mixpass.kernels.weights import INTERLEAVED, PLAIN, Packed, Weight
from mixpass.ops.offloaded import ExpertCache, OffloadedLayer, tensors_of

PLACES = ("auto", "cpu", "disk", False)
CACHE_SHARE = 0.7  # of the memory that the other weights leave free; the rest is for attention's cache and activations
ALL_FIT_SHARE = 0.9  # "cpu" takes this much, if it then holds all the experts
READ_AHEAD = 2  # experts that are on their way while one is stored
CPU = torch.device("cpu")


def checked_options(place: Any, most: Any) -> tuple[str | bool, int | None]:
    if not (place is False or (isinstance(place, str) and place in PLACES)):
        raise ConfigError(f"offload_experts must be one of {', '.join(map(repr, PLACES))}, not {place!r}")
    if most is None:
        return place, None
    if place is False:
        raise ConfigError("max_expert_memory bounds offloaded experts, and offload_experts is False")
    try:
        text = most.strip().upper() if isinstance(most, str) else None  # accelerate takes "gb" for gigabits
        size = int(most) if text is None or text.isdigit() else convert_file_size_to_int(text)
    except (ValueError, TypeError, OverflowError):
        size = 0
    if size < 1 or isinstance(most, bool):
        raise ConfigError(f'max_expert_memory must be a number of bytes, or a size such as "12GB", not {most!r}')
    return place, size


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.3g} GB"


def _empty_like(conversion: Conversion, dtype: torch.dtype, count: int, device: Any) -> Weight:
    """A stack of `count` such experts."""

    def empty(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        like = torch.empty(count, rows, columns, dtype=dtype, device="meta")
        return on_huge_pages(like) if device == CPU else torch.empty_like(like, device=device)

    (outputs, inputs), form = conversion.shape[-2:], conversion.held
    if form == PLAIN:
        return empty(outputs, inputs, dtype)
    scales = empty(*form.scale_shape(outputs, inputs), RAW_BITS[form.scale_dtype.itemsize])
    return Packed(empty(outputs, inputs // form.per_byte, torch.uint8), scales, form)


class StoredExperts:
    """One module's experts in the checkpoint. `conversions` are by the paths of its weights."""

    def __init__(
        self, conversions: dict[str, Conversion], dtype: torch.dtype, reader: TensorReader, kernels: Callable[[], Any]
    ) -> None:
        self.conversions, self.dtype, self._reader, self._kernels = conversions, dtype, reader, kernels
        self.count = next(iter(conversions.values())).shape[0]
        self.kind = dtype, *((each.shape[1:], each.held) for each in conversions.values())
        self.bytes_each = sum(each.nbytes for weight in self.empty(1, "meta") for each in tensors_of(weight))

    def empty(self, count: int, device: Any) -> list[Weight]:
        return [_empty_like(each, self.dtype, count, device) for each in self.conversions.values()]

    def _headers(self, expert: int) -> list[Header]:
        parts = (each.source(part, expert) for each in self.conversions.values() for part in range(len(each.sources)))
        return list(dict.fromkeys(header for source in parts for header in (source.data, source.scales) if header))

    def _weights(self, expert: int, reads: dict[Header, Future[Tensor]]) -> Iterator[Any]:
        for each in self.conversions.values():
            yield matrix_parts(lambda header: reads[header].result(), each, expert, self._kernels)

    def read(self, experts: Sequence[int]) -> Iterator[Iterator[Any]]:
        """Threads read into buffers of their own, so that one which outlives an interrupt can spoil nothing."""
        waiting: deque[dict[Header, Future[Tensor]]] = deque()
        for place, expert in enumerate(experts):
            for ahead in experts[place + len(waiting) : place + READ_AHEAD + 1]:
                waiting.append({header: self._reader.submit(header) for header in self._headers(ahead)})
            yield self._weights(expert, waiting.popleft())

    def as_layer(self) -> OffloadedLayer:
        stored_bytes = sum(header.nbytes for header in self._headers(0))
        return OffloadedLayer(self.count, len(self.conversions), self.read, stored_bytes)


class Offloading:
    """The experts that a model offloads. `place` is "cpu" or "disk", and `reason` is why, if nobody asked for it."""

    def __init__(self, stored: Sequence[StoredExperts], place: str, most: int | None, reason: str | None) -> None:
        self._stored, self._place, self._most, self._reason = stored, place, most, reason
        self.layers = [each.as_layer() for each in stored]
        self._total = sum(each.count * each.bytes_each for each in stored)
        self._check_room({each.kind: each.bytes_each for each in stored}, most or math.inf)

    @staticmethod
    def _check_room(sizes: dict[Any, int], budget: float) -> None:
        if (least := sum(sizes.values())) > budget:
            raise ConfigError(f"max_expert_memory must hold one expert, of {least:,} bytes, and is {int(budget):,}")

    def keys(self) -> dict[str, int]:
        """Each offloaded weight's key, by its path."""
        pairs = zip(self._stored, self.layers, strict=True)
        return {path: key for each, layer in pairs for path, key in zip(each.conversions, layer.keys, strict=True)}

    def _budget(self, devices: set[torch.device]) -> float:
        free = sum(map(free_bytes, devices))
        if self._most is None:
            all_fit = self._place == "cpu" and self._total <= ALL_FIT_SHARE * free
            return self._total if all_fit else min(self._total, CACHE_SHARE * free)
        if (budget := min(self._total, self._most)) > free:
            raise ConfigError(f"max_expert_memory allows {_gigabytes(budget)}, where {_gigabytes(free)} are free")
        return budget

    def allocate(self, model: Any) -> None:
        """Gives the layers their caches, once the other weights are in place. Each kind gets an equal share."""
        hooked, groups = execution_devices(dict(model.named_modules())), defaultdict(list)
        for stored, layer in zip(self._stored, self.layers, strict=True):
            path = next(iter(stored.conversions))
            own = hooked.get(path.rpartition(".")[0]) or model.get_parameter(path + CODES).device
            groups[stored.kind, CPU if self._place == "cpu" else own].append((stored, layer))
        budget = self._budget({device for _, device in groups})
        self._check_room(sizes := {key: members[0][0].bytes_each for key, members in groups.items()}, budget)
        spare, others = int(budget) - sum(sizes.values()), max(1, self._total - sum(sizes.values()))
        held = 0
        for (_, device), members in groups.items():
            first, count = members[0][0], sum(stored.count for stored, _ in members)
            slots = 1 + (count - 1) * spare // others
            weights, held = first.empty(slots, device), held + slots * first.bytes_each
            resident = self._place == "cpu" and slots == count
            if resident and wants_interleaving(device, first.dtype):  # It pays only if each expert is read once.
                weights = list(map(_interleaved, weights))
            cache = ExpertCache(weights)
            for _, layer in members:
                layer.cache = cache
                deque(cache.batches(layer, range(layer.count if resident else 0)))
        if self._reason:
            runs = "run on the CPU" if self._place == "cpu" else "are read from the checkpoint as they are needed"
            warn_caller(
                f"{model.name_or_path}: {self._reason}. Its {_gigabytes(self._total)} of experts {runs}, with "
                f"{_gigabytes(held)} of them in memory. offload_experts and max_expert_memory control this."
            )


def _interleaved(weight: Weight) -> Weight:
    if isinstance(weight, Packed) and weight.can_interleave:
        return weight._replace(codes=weight.codes.view(INTERLEAVED))
    return weight
