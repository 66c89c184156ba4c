"""The model's version: one value, read from the whole model, that differs whenever the model's answers could.

| part | what it covers | what must be made again when it differs |
| --- | --- | --- |
| `structure` | code, attributes, hooks, shapes | the program, and all below |
| `objects` | which modules and tensors, at which addresses | replays, and all below |
| `writes` | in-place writes and optimizer steps | derived weights, cached pages |
| `checksum()` | the bytes of the weights | cached pages |

Reading a version walks the model, which takes milliseconds. Each step asks only its guards whether that is needed.
"""

import functools
import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from mixpass.hf import fingerprint
from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.placement import offloaded_weights
from mixpass.hf.rope import is_cached_by_rope
from mixpass.ops.backends import choose_backend, load_backend
from mixpass.torch_private import buffers_of, local_part, parameters_of, version_of

_address = operator.methodcaller("data_ptr")


class _OptimizerSteps:
    """torch does not count what a fused optimizer writes, nor what one writes through `.data`."""

    def __init__(self) -> None:
        self.total, self._by_parameter = 0, WeakIdKeyDictionary()
        register_optimizer_step_post_hook(self._count)

    def _count(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # torch counts a compiled step's writes.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self._by_parameter[parameter] = self.total + 1
            self.total += 1

    def latest(self, tensors: list[Tensor]) -> int:
        """The number of the last step that had one of these. A step of another model's optimizer changes nothing."""
        return max((self._by_parameter.get(each, 0) for each in tensors), default=0) if self.total else 0


_optimizer_steps = functools.cache(_OptimizerSteps)


class Guards:
    """They hold while everything that a version was read from still holds what it did. No Python runs for each item."""

    def __init__(self, containers: list[Any], tensors: list[Tensor], readers: list[Callable[[], Any]]) -> None:
        self._containers, self._tensors, self._readers = containers, tensors, readers
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._seen = self._read()
        self.addresses, self.write_counts = self._seen[:2]

    def _read(self) -> tuple[Any, ...]:
        return (
            list(map(_address, self._tensors)),
            list(map(version_of, self._counted)),
            _optimizer_steps().total,
            gc.get_referents(*self._containers),  # the items of them all, in one call
            list(map(operator.call, self._readers)),
        )

    def hold(self) -> bool:
        try:
            return self._read() == self._seen
        except Exception:  # A tensor or an array was replaced, and `==` between two of them has no truth value.
            return False

    def broken_by(self, action: Callable[[], None]) -> set[int]:
        """Runs `action`, and returns the ids of the containers and tensors that it changed."""

        def states() -> dict[int, Any]:
            items = {id(each): list(map(id, gc.get_referents(each))) for each in self._containers}
            return items | {id(tensor): version_of(tensor) for tensor in self._counted}

        before = states()
        action()
        return {key for key, state in states().items() if state != before[key]}


class Version:
    """`constants` are further tensors that the model's code reads, such as those in a hook's closure.

    `volatile` has the ids of the containers and tensors that the model's own forward changes. They get no guard.
    """

    def __init__(self, model: nn.Module, constants: Iterable[Tensor] = (), volatile: Container[int] = ()) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.offloaded, self.frozen = offloaded_weights(self.modules), frozen_paths(self.modules)
        self.tensors: dict[str, Tensor] = {}  # parameters and buffers, by path
        watched = []
        for path, module in self.modules.items():
            is_rope = "rope_type" in vars(module)
            for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
                if tensor is not None:
                    self.tensors[key := f"{path}.{name}" if path else name] = tensor
                    # The model's own forward replaces an offloaded weight, and the frequencies that rope caches.
                    cached = is_rope and "original" not in name and is_cached_by_rope(module, name)
                    if not (cached or key in self.offloaded):
                        watched.append(tensor)

        self.frozen = {path for path in self.frozen if not self.tensors[path].is_inference()}  # No write is counted.
        walk = fingerprint.walk_model(self.modules)
        self.structure = fingerprint.Fingerprint((*walk.values, *self._tensor_types()), walk.held)
        self._others = [each for each in (*walk.tensors, *constants) if each.layout is torch.strided]
        watched += self._others
        watched += [part for tensor in watched if (part := local_part(tensor)) is not tensor]  # counted apart
        containers = walk.containers
        if volatile:
            containers = [each for each in containers if id(each) not in volatile]
            watched = [each for each in watched if id(each) not in volatile]
        self.guards = Guards(containers, watched, walk.readers)
        self.objects = list(map(id, (*self.modules.values(), *watched))), self.guards.addresses
        self.writes = self.guards.write_counts, _optimizer_steps().latest(watched)

    def __eq__(self, other: object) -> bool:
        parts = operator.attrgetter("structure", "objects", "writes")
        return isinstance(other, Version) and parts(self) == parts(other)

    def _tensor_types(self) -> Iterator[Hashable]:
        ties: dict[int, str] = {}
        for path, tensor in sorted(self.tensors.items()):  # a parametrization reorders them
            if path in self.offloaded:  # the model's own forward unties them
                yield path, tensor.shape, tensor.dtype
            else:
                yield ties.setdefault(id(tensor), path), tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def checksum(self, backend: str = "auto") -> list[list[int]]:
        """Reads each of this process's weights once, but for the frozen ones. Nothing else sees a `.data` write."""
        held = {id(each): self.offloaded.get(at, each) for at, each in self.tensors.items() if at not in self.frozen}
        sums = defaultdict(list)
        for weight in (*held.values(), *self._others):
            for words in _words(local_part(weight) if isinstance(weight, Tensor) else weight(torch.device("cpu"))):
                kernels = load_backend(backend if backend == "reference" else choose_backend("auto", words.device))
                sums[words.device].append(kernels.checksum(words))
        return [torch.stack(parts).tolist() for parts in sums.values()]


def plain_parts(tensor: Any) -> Iterator[Tensor]:
    """A subclass, such as torchao's or a DTensor, keeps its data in plain tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, name))
    elif isinstance(tensor, Tensor) and not tensor.is_meta and tensor.numel():
        yield tensor


def _words(weight: Tensor) -> Iterator[Tensor]:
    for tensor in plain_parts(weight):
        in_memory_order = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        raw = in_memory_order.contiguous().view(-1).view(torch.uint8)
        if len(raw) % 4 or raw.storage_offset() % 4 or raw.data_ptr() % 4:
            raw = F.pad(raw, (0, 4 - len(raw) % 4))
        yield raw.view(torch.int32)
