"""Follows the axis of the keys through a graph of fixed sizes, so that labels are needed for a few keys only.

A label for each score of a long prompt would take gigabytes. If every move carries the axis whole, it treats all keys
alike, and the same moves on a shorter axis show where elements go.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator, Path, joins_columns
from mixpass.patterns.graph import MOVES, Refusal, arguments, aten, inputs, is_float_cast, op, operand, shape

FEW_KEYS = 3


class Place(NamedTuple):
    """Along `dim`, which counts from the end, consecutive keys are `inner` entries apart."""

    dim: int
    inner: int = 1


class FewKeys(Evaluator):
    """The nodes that it has followed have FEW_KEYS in place of `keys`, plus one if they hold a sink."""

    def __init__(self, keys: int) -> None:
        super().__init__()
        self.keys = keys
        self.shortened: dict[Node, list[int]] = {}

    def shape(self, node: Node) -> list[int]:
        return self.shortened.get(node) or super().shape(node)

    def _call(self, node: Node, known: Mapping[Node, Any]) -> Any:
        if op(node) in (aten.reshape, aten.expand):
            return op(node)(known[operand(node)], self.shape(node))
        return super()._call(node, known)[tuple(map(slice, self.shape(node)))]

    def _shorten(self, node: Node, place: Place) -> None:
        extents = super().shape(node)
        groups, sinks = divmod(extents[place.dim], self.keys * place.inner)
        extents[place.dim] = groups * place.inner * FEW_KEYS + sinks
        if not groups or sinks > 1 or self.shortened.setdefault(node, extents) != extents:
            raise Refusal(node, "its keys are shuffled or cut")

    def _before(self, step: Node, place: Place) -> Place:
        """Where the keys are in the operand of a move."""
        extents = super().shape(step)
        if op(step) is aten.reshape:
            stride, source = place.inner * math.prod(extents[place.dim :][1:]), super().shape(operand(step))
            dim = next(dim for dim in range(-len(source), 0) if math.prod(source[dim:][1:]) <= stride)
            inner, remainder = divmod(stride, math.prod(source[dim:][1:]))
            if not remainder:
                return Place(dim, inner)
        elif op(step) is aten.permute:
            return place._replace(dim=operand(step, 1)[place.dim] % len(extents) - len(extents))
        elif op(step) is aten.select:
            return place._replace(dim=place.dim - (operand(step, 1) % (len(extents) + 1) > place.dim % len(extents)))
        elif op(step) is aten.slice and (arguments(step)["dim"] - place.dim) % len(extents) == 0:
            if shape(operand(step))[place.dim] == self.keys + 1 and not arguments(step)["start"]:
                return place
        elif len(shape(operand(step))) >= -place.dim:
            return place
        raise Refusal(step, "its keys are shuffled or cut")

    def along(self, path: Path, place: Place) -> Place:
        """Follows the key axis from the end of a path back to its source."""
        for step in reversed(path.steps):
            self._shorten(step, place)
            place = self._before(step, place)
        self._shorten(path.source, place)
        return place

    def to_leaves(self, path: Path, place: Place) -> None:
        """Follows the key axis back to the leaves at which `Evaluator.origins` stops."""
        node, place = path.source, self.along(path, place)
        if joins_columns(node):
            for source in inputs(node):
                self.to_leaves(Path(source, (), 1), place)
        elif op(node) in MOVES or is_float_cast(node):
            self.to_leaves(Path(operand(node), (node,), 1), place)
