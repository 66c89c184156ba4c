"""Running parts of a graph on small real tensors, to learn where their elements go."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from mixpass.patterns.graph import (
    MOVES,
    Refusal,
    Size,
    arguments,
    aten,
    is_float_cast,
    is_size,
    op,
    operand,
    scalar_factor,
    shape,
    size,
)

LEAF_SPAN = 1 << 40
JOINS = (aten.cat, aten.slice_scatter)


@dataclass(frozen=True)
class Path:
    """A value that is `factor` times `source` with its elements moved. `steps` runs from the source onwards."""

    source: Node
    steps: tuple[Node, ...]
    factor: float

    @classmethod
    def behind(cls, node: Node) -> "Path":
        steps: list[Node] = []
        factor = 1.0
        while op(node) in MOVES or is_float_cast(node) or scalar_factor(node) is not None:
            factor *= 1 if (scale := scalar_factor(node)) is None else scale
            steps.append(node)
            node = operand(node)
        return cls(node, tuple(reversed(steps)), factor)


class Evaluator:
    """Runs nodes with each symbolic size set to a number.

    Moving ops do the same thing at every length that the trace's guards admit, so labels followed at one length tell
    where elements go at all of them.
    """

    def __init__(self, sizes: Mapping[sympy.Symbol, int] | None = None) -> None:
        self.sizes = dict(sizes or {})

    def number(self, extent: Size) -> int:
        if isinstance(extent, int):
            return extent
        for symbol in sorted(extent.free_symbols - self.sizes.keys(), key=str):
            self.sizes[symbol] = sympy.nextprime(max(self.sizes.values(), default=5))
        return int(extent.xreplace(self.sizes))

    def shape(self, node: Node) -> list[int]:
        return [self.number(extent) for extent in shape(node)]

    def numbered(self, node: Node) -> Tensor:
        """A tensor of the node's shape that holds 0, 1, 2 and so on."""
        return torch.arange(math.prod(self.shape(node))).view(self.shape(node))

    def _call(self, node: Node, known: Mapping[Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: self.number(size(n)) if is_size(n) else known[n])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "cpu"}
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def move(self, labels: Tensor, steps: Collection[Node]) -> Tensor:
        """Applies the moves among `steps` to `labels`."""
        for step in steps:
            if op(step) in MOVES:
                labels = self._call(step, {operand(step): labels})
        return labels

    def origins(self, path: Path, any_join: bool = False) -> tuple[Tensor, list[Node]]:
        """Where each element comes from, as `index of the leaf * LEAF_SPAN + offset in it`, and the leaves.

        A leaf is a node that computes something, or joins along another axis than the last. With `any_join`, only a
        join along an axis of symbolic size is one.
        """
        leaves: list[Node] = []
        known: dict[Node, Tensor] = {}

        def visit(node: Node) -> Tensor:
            if node in known:
                return known[node]
            if is_float_cast(node):
                known[node] = visit(operand(node))
            elif op(node) in MOVES or joins_columns(node) or (any_join and _joins_fixed_axis(node)):
                sources = {source: visit(source) for source in node.all_input_nodes if not is_size(source)}
                known[node] = self._call(node, sources)
            else:
                known[node] = self.numbered(node) + len(leaves) * LEAF_SPAN
                leaves.append(node)
            return known[node]

        return self.move(visit(path.source), path.steps), leaves

    def run(self, node: Node, given: Mapping[Node, Tensor]) -> Tensor:
        """The value of a node that reads nothing but `given` and sizes."""
        known: dict[Node, Any] = dict(given)

        def visit(current: Node) -> None:
            if current in known or is_size(current):
                return
            if current.op != "call_function":
                raise Refusal(node, f"it also depends on {current.name}")
            for source in current.all_input_nodes:
                visit(source)
            known[current] = self._call(current, known)

        visit(node)
        return known[node]


def _joins_fixed_axis(node: Node) -> bool:
    return op(node) in JOINS and isinstance(shape(node)[arguments(node)["dim"]], int)


def joins_columns(node: Node) -> bool:
    return op(node) in JOINS and (arguments(node)["dim"] + 1) % len(shape(node)) == 0
