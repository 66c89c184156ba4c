"""Experts that are not on their layer's device: the ops find them in a cache, which reads those that it lacks.

An op takes such a weight as it takes a packed one, so the compiler sees no difference. In place of codes and scales, it
gets two int64 for each expert: the weight's key in this process, and the expert's number.
"""

import functools
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from mixpass.errors import MixpassError
from mixpass.kernels.weights import Packed, Weight, WeightFormat

OFFLOADED = "offloaded"  # The format is this word, and then a matrix's outputs and inputs.
PROBED_EXPERTS = 3


class Offloaded(NamedTuple):
    """A weight [..., out, in], with the members of `Packed` that do not read it."""

    codes: Tensor  # [...]: the weight's key
    scales: Tensor  # [...]: the expert's number
    format: str

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape, *map(int, self.format.split()[1:])

    def expert(self, number: int) -> "Offloaded":
        return Offloaded(self.codes[number], self.scales[number], self.format)


def described(codes: Tensor, scales: Tensor, form: str) -> Packed | Offloaded:
    return (
        Offloaded(codes, scales, form)
        if form.startswith(OFFLOADED)
        else Packed(codes, scales, WeightFormat.parse(form))
    )


def reads_offloaded(node: Node) -> bool:
    """Such an op waits for its ids and runs Python, so it can be neither called natively nor captured in a graph."""
    return any(isinstance(each, str) and each.startswith(OFFLOADED) for each in node.args)


class Counts(Protocol):
    expert_hits: int
    expert_misses: int
    expert_bytes_read: int


_counts: ContextVar[Counts | None] = ContextVar("counts", default=None)
_probing = ContextVar("probing", default=False)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


counting_experts = functools.partial(_setting, _counts)
# Within it, a few experts stand in for all, in the program and in the model's own forward alike. The probe compares the
# two, and would otherwise read most of the checkpoint several times.
with_few_experts = functools.partial(_setting, _probing, True)


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    return (weight.codes, weight.scales) if isinstance(weight, Packed) else (weight,)


# For each of the layer's weights, each part's tensors, as `tensors_of` orders them.
Expert = Iterable[Sequence[Sequence[Tensor]]]
Reader = Callable[[Sequence[int]], Iterator[Expert]]
_layers: weakref.WeakValueDictionary[int, "OffloadedLayer"] = weakref.WeakValueDictionary()


class OffloadedLayer:
    """One module's experts. `stored_bytes` is what one of them takes in the checkpoint."""

    cache: "ExpertCache"

    def __init__(self, count: int, weights: int, read: Reader, stored_bytes: int) -> None:
        self.count, self.read, self.stored_bytes = count, read, stored_bytes
        first = secrets.randbits(62)  # A key that has strayed into another process names nothing there.
        self.keys = range(first, first + weights)
        _layers.update(dict.fromkeys(self.keys, self))

    def picked(self, ids: Tensor) -> Tensor:
        """The ids on the host, with -1 for those that are not this layer's."""
        own = ((ids := ids.cpu()) >= 0) & (ids < self.count)
        return (ids % PROBED_EXPERTS if _probing.get() else ids).where(own, -1)

    def __deepcopy__(self, memo: Any) -> "OffloadedLayer":
        return self  # Nothing writes to it.

    def __reduce__(self) -> Any:
        raise MixpassError("a model with offloaded experts cannot be pickled: call mixpass.load where it is needed")


def find(weight: Offloaded) -> tuple[OffloadedLayer, int]:
    """The weight's layer, and its place among that layer's weights."""
    key = int(weight.codes.reshape(-1)[0])
    if (layer := _layers.get(key)) is None:
        raise MixpassError("these experts were offloaded by a model that is no longer loaded: load it again")
    return layer, layer.keys.index(key)


def unfilled_bytes() -> int:
    """The host memory that the caches will yet take. The system counts a page as used once it is written to."""
    return sum(cache.unfilled_bytes for cache in {getattr(each, "cache", None) for each in _layers.values()} if cache)


def _copy(target: Tensor, source: Tensor) -> None:
    """On one thread where it can. torch's other threads would spin afterwards, and take the cores from the readers."""
    if target.is_cpu and target.dtype == source.dtype and source.is_contiguous():
        target.view(-1).view(torch.uint8).numpy()[:] = source.view(-1).view(torch.uint8).numpy()
    else:
        target.copy_(source)


class ExpertCache:
    """Holds the most recently used experts of the layers that have one shape. `weights` are [slots, out, in].

    A slot has no owner while it is written, so an error or an interrupt leaves the cache right.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, self.lock = weights, threading.Lock()
        self.device, self.slots = tensors_of(weights[0])[0].device, weights[0].shape[0]
        self._owners: list[tuple[int, int] | None] = [None] * self.slots  # a layer's first key, and an expert
        self._last_slots: dict[tuple[int, int], int] = {}  # where each expert was put, and may still be
        # The least recently used first. The last slot fills first, since a GPU's kernels are checked on that one.
        self._by_use = OrderedDict.fromkeys(reversed(range(self.slots)))

    @property
    def unfilled_bytes(self) -> int:
        each = sum(tensor[0].nbytes for weight in self.weights for tensor in tensors_of(weight) if tensor.is_cpu)
        return each * self._owners.count(None)

    def _slot_of(self, owner: tuple[int, int]) -> int | None:
        slot = self._last_slots.get(owner)
        return slot if slot is not None and self._owners[slot] == owner else None

    def _store(self, owner: tuple[int, int], expert: Expert) -> int:
        slot = next(iter(self._by_use))
        self._owners[slot] = None
        for weight, parts in zip(self.weights, expert, strict=True):
            if isinstance(weight, Packed) and weight.interleaved:
                codes, scales = (torch.cat(each) for each in zip(*parts, strict=True))
                parts = [tensors_of(Packed(codes, scales, weight.format).in_other_layout())]
            for tensor, own in zip(tensors_of(weight), zip(*parts, strict=True), strict=True):
                for rows, part in zip(tensor[slot].chunk(len(own)), own, strict=True):
                    _copy(rows, part)
        self._by_use.move_to_end(slot)
        self._last_slots[owner], self._owners[slot] = slot, owner
        return slot

    def batches(self, layer: OffloadedLayer, experts: Sequence[int]) -> Iterator[dict[int, int]]:
        """Brings in each expert once, as many at a time as fit, and gives their slots. The caller holds `lock`."""
        key, counts = layer.keys[0], _counts.get()
        batch = {each: slot for each in experts if (slot := self._slot_of((key, each))) is not None}
        missing = [each for each in experts if each not in batch]
        for slot in batch.values():
            self._by_use.move_to_end(slot)
        if counts is not None:
            counts.expert_hits += len(batch)
        for number, expert in zip(missing, layer.read(missing), strict=True):
            if len(batch) == self.slots:
                yield batch
                batch = {}
            batch[number] = self._store((key, number), expert)
            if counts is not None:
                counts.expert_misses += 1
                counts.expert_bytes_read += layer.stored_bytes
        yield batch
