"""Finds the layers that do the same thing as an earlier one, so that only one of each kind is traced.

Tracing with a symbolic length takes most of a second a layer. Running on fake tensors of one fixed length is many
times cheaper, and shows every operation, constant and weight that a layer uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixpass import torch_private
from mixpass.compiler.trace.branches import Untraceable
from mixpass.compiler.trace.stand_ins import is_stored
from mixpass.hf import fingerprint
from mixpass.patterns.graph import aten
from mixpass.torch_private import pytree

MOST_PIECES = 64
PADDING = {aten.constant_pad_nd, aten.slice, aten.alias, aten.clone, aten.view, aten._unsafe_view}


@dataclass
class LayerCall:
    """The ops of one call of a layer. Tensors are numbered as they appear, so identical calls have equal `steps`."""

    path: str
    steps: list[Any]
    names: dict[int, int]
    weights: list[Tensor] = field(default_factory=list)
    returned: set[int] = field(default_factory=set)
    self_contained: bool = True  # it shares tensors with other layers only through its arguments and results

    def ops_but_padding(self, size_from: int) -> list[Any]:
        """The ops that do more than pad or cut, each with its constants. Integers from `size_from` on are sizes."""

        def is_setting(leaf: Any) -> bool:
            return isinstance(leaf, tuple) and not (leaf[0] is int and abs(leaf[1]) >= size_from)

        ops = (step for step in self.steps if isinstance(step, tuple) and hasattr(step[0], "overloadpacket"))
        return [
            (function, given if isinstance(given, str) else list(filter(is_setting, given)))
            for function, given in ops
            if function.overloadpacket not in PADDING and function.namespace != "prim"
        ]


def find_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The model's layers by path: the members of its outermost module lists."""
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{layer}.") for layer in layers):
            layers |= {f"{path}.{name}": layer for name, layer in module.named_children()}
    return layers


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class ShapeOnlyTrace(torch_private.TorchDispatchMode):
    """A dispatch mode that records each layer's ops while a forward runs on fake tensors."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self._cuts: set[int] = set()  # the tokens at which the forward has cut the sequence
        self.calls: list[LayerCall] = []
        self._current: LayerCall | None = None
        self._makers: dict[int, tuple[Tensor, LayerCall | None]] = {}  # holds the tensors, so that ids stay unique

    def layer(self, path: str, layer: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        self._note_reads(given)
        # The fingerprint covers branches that this length does not take, which the ops would not show.
        call = self._current = LayerCall(path, [fingerprint.of_layer_call(layer, (args, kwargs))], {})
        for tensor in given:
            call.names.setdefault(id(tensor), len(call.names))
        call.steps.append([(self._name(tensor), tensor.shape, tensor.dtype) for tensor in given])
        versions = list(map(torch_private.version_of, given))
        result = run(*args, **kwargs)
        leaves, structure = pytree.tree_flatten(result)
        call.steps.append((structure, list(map(self._name, leaves))))
        call.returned = set(map(id, leaves))
        call.self_contained &= versions == list(map(torch_private.version_of, given))
        self.calls.append(call)
        self._current = None
        return result

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            _, maker = self._makers.get(id(tensor), (None, None))
            if maker is not None and maker is not self._current and id(tensor) not in maker.returned:
                maker.self_contained = False

    def _name(self, leaf: Any) -> Any:
        call = self._current
        assert call is not None
        if not isinstance(leaf, Tensor):
            return type(leaf), leaf
        if id(leaf) not in call.names:
            call.names[id(leaf)] = len(call.names)
            call.weights.append(leaf)
            call.steps.append((leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
            call.self_contained &= is_stored(leaf)
        return call.names[id(leaf)]

    def _stop_a_loop(self, kind: Any, args: Any) -> None:
        """A Python loop over the example's tokens would take many minutes, and hold for that length only."""
        if kind not in (aten.select, aten.slice, aten.unbind, aten.split) or not args[0].ndim:
            return
        named = dict(zip(["size", "dim"] if kind is aten.split else ["dim", "start"], args[1:], strict=False))
        extent = args[0].shape[named.get("dim", 0)]
        if extent % self._length == 0 and extent:
            self._cuts.add((named.get("start") or 0) % extent)
            pieces = extent // named.get("size", 1) if kind in (aten.unbind, aten.split) else len(self._cuts)
            if pieces > MOST_PIECES:
                raise Untraceable("it loops over its tokens in Python")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # DTensor then dispatches the op again, on the local shard
        if torch_private.schema_of(function).is_mutable and any(map(is_stored, tensors_in(args[0]))):
            raise Untraceable("it changes a tensor that outlives the call")  # fake mode may run it for real
        self._stop_a_loop(function.overloadpacket, args)
        result = function(*args, **(kwargs or {}))
        operands = pytree.tree_leaves((args, kwargs))
        self._note_reads(tensors_in(operands))
        if self._current is not None:
            literal = function is torch.ops.aten.lift_fresh.default  # torch.tensor(...), which is new in each call
            with torch_private.disable_current_modes():
                given = repr(args[0].tolist()) if literal else list(map(self._name, operands))
            self._current.steps.append((function, given))
        for tensor in tensors_in(result):
            self._makers.setdefault(id(tensor), (tensor, self._current))
            if self._current is not None:
                self._current.names.setdefault(id(tensor), len(self._current.names))
        return result

    def exchange(self, tensors: dict[int, Tensor]) -> None:
        """Replaces the recorded weights that have these ids, since each trace makes its own fake weights."""
        for call in self.calls:
            call.weights = [tensors.get(id(weight), weight) for weight in call.weights]

    def originals(self) -> list[int]:
        """For each call, the index of the first identical call. That is its own index if it must be traced."""
        firsts: list[int] = []
        found = []
        for index, call in enumerate(self.calls):
            alike = (first for first in firsts if call.self_contained and self.calls[first].steps == call.steps)
            found.append(next(alike, index))
            if found[-1] == index and call.self_contained:
                firsts.append(index)
        return found
