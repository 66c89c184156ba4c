"""Adds nodes to a graph, with the metadata that the matchers read."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from mixpass import torch_private
from mixpass.ops.library import FAKES
from mixpass.patterns.graph import MOVES, Size, aten, inputs, is_size, op, operand, shape, size, value, varies

SIZE_OPS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Pow": operator.pow,
}


def mark_varying(graph: Graph) -> None:
    """Spreads `varies` from the placeholders."""
    for node in graph.nodes:
        if node.op != "placeholder":
            node.meta["varies"] = any(map(varies, inputs(node)))


def add_input(graph: Graph, name: str, source: tuple[str, Any], example: Any = None) -> Node:
    """A placeholder that the program fills from `source`: "step", "weights" or "caches", and a key."""
    placeholders = graph.find_nodes(op="placeholder")
    known = next((node for node in placeholders if node.meta.get("source") == source), None)
    if known is not None:
        return known
    with graph.inserting_after(placeholders[-1]):
        node = graph.placeholder(name)
    node.meta.update(source=source, val=example, varies=source[0] == "step")
    return node


class Builder:
    """Calling it adds an op before the node given to `before`. Sizes in the arguments may be sympy expressions.

    With `reuse`, an op that this builder has already added is not added again.
    """

    def __init__(self, graph: Graph, reuse: bool = False) -> None:
        self.graph, self.reuse = graph, reuse
        self._meta: dict[str, Any] = {}
        self._added: dict[str, Node] = {}
        self._examples: dict[str, Any] = {}
        sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta["val"], torch.SymInt))
        self._sizes: dict[Size, Node] = {size(node): node for node in sizes}

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        self._meta = {key: node.meta[key] for key in ("scope", "layer") if key in node.meta}
        with self.graph.inserting_before(node):
            yield

    def size(self, extent: Size) -> Node | int:
        """One node for each distinct size, computed from the symbols alone so that it keeps no tensor alive."""
        extent = size(extent)
        if isinstance(extent, int):
            return extent
        if extent not in self._sizes or torch_private.is_erased(self._sizes[extent]):
            node: Any = self.size(extent.args[0])
            for term in extent.args[1:]:
                node = self._combine(SIZE_OPS[type(extent).__name__], node, self.size(term))
            self._sizes[extent] = node
        return self._sizes[extent]

    def _combine(self, function: Callable[..., Any], *terms: Node | int) -> Node:
        earlier = [*self.graph.find_nodes(op="placeholder"), *(term for term in terms if isinstance(term, Node))]
        with self.graph.inserting_after(max(earlier)):
            node = self.graph.call_function(function, terms)
        node.meta.update(val=function(*map_arg(terms, value)), varies=False)
        return node

    def __call__(self, target: Any, *args: Any, example: Any = None, **kwargs: Any) -> Node:
        """`example` is the result's fake value, if the caller has it."""
        args = map_aggregate(args, lambda arg: self.size(arg) if isinstance(arg, sympy.Expr) else arg)
        identity = repr((target, args, kwargs)) if self.reuse else ""
        if identity in self._added and not torch_private.is_erased(self._added[identity]):
            return self._added[identity]
        node = self.graph.call_function(target, args, kwargs)
        example = self._example(node) if example is None else example
        node.meta.update(self._meta, val=example, varies=any(map(varies, inputs(node))))
        if self.reuse:
            self._added[identity] = node
        return node

    def _example(self, node: Node) -> Any:
        """Fake ops on symbolic shapes are slow, and identical layers ask for the same ones."""

        def describe(source: Node) -> Any:
            fake = value(source)
            return size(source) if is_size(source) else (shape(source), fake.dtype, fake.device)

        call = (node.args, node.kwargs)
        key = repr((node.target, map_arg(call, describe)))
        if key not in self._examples:
            args, kwargs = map_arg(call, value)
            mode = torch_private.detect_fake_mode([value(source) for source in self.graph.find_nodes(op="placeholder")])
            function = FAKES.get(node.target, node.target)
            assert mode is not None and callable(function)
            with mode:
                self._examples[key] = function(*args, **kwargs)
        return self._examples[key]

    def replay(self, step: Node, source: Node) -> Node:
        """The op of `step` on another first argument."""
        return self(step.target, source, *step.args[1:], **step.kwargs)

    def moved(self, node: Node, steps: Sequence[Node]) -> Node:
        """Only the moves among `steps`: scales are folded elsewhere, and the kernels choose their own precision."""
        for step in steps:
            if op(step) is aten.reshape:
                node = self.reshape(node, *shape(step))
            elif op(step) in MOVES:
                node = self.replay(step, node)
        return node

    def reshape(self, node: Node, *extents: Size) -> Node:
        if op(node) is aten.reshape and shape(node) != extents:
            node = operand(node)
        return node if shape(node) == extents else self(aten.reshape.default, node, list(extents))

    def permute(self, node: Node, *dims: int) -> Node:
        return node if list(dims) == sorted(dims) else self(aten.permute.default, node, list(dims))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(aten._to_copy.default, node, dtype=dtype)

    def hoisted(self, node: Node) -> Node:
        """A value that depends on weights alone, made contiguous. It is computed when they change, not in a step."""
        result = self(aten.contiguous.default, node, example=value(node).contiguous())
        result.meta["hoisted"] = True
        return result

    def cat(self, parts: Sequence[Node], dim: int) -> Node:
        return parts[0] if len(parts) == 1 else self(aten.cat.default, list(parts), dim)

    def full(self, extents: Sequence[Size], fill: Any, like: Node, dtype: torch.dtype | None = None) -> Node:
        return self(aten.full.default, list(extents), fill, dtype=dtype or value(like).dtype, device=value(like).device)

    def take(self, node: Node, dim: int, index: Sequence[int]) -> Node:
        """The entries `index` along `dim`, as few slices as possible."""
        runs: list[range] = []
        for at in index:
            if runs and len(runs[-1]) == 1 and at > runs[-1].start:
                runs[-1] = range(runs[-1].start, at + 1, at - runs[-1].start)
            elif runs and at == runs[-1][-1] + runs[-1].step:
                runs[-1] = range(runs[-1].start, at + 1, runs[-1].step)
            else:
                runs.append(range(at, at + 1))
        if runs == [range(shape(node)[dim])]:
            return node
        return self.cat([self(aten.slice.Tensor, node, dim, run.start, run.stop, run.step) for run in runs], dim)


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement, delete_user_cb=lambda user: user is not replacement)
    node.graph.erase_node(node)


def prune(graph: Graph) -> None:
    """Drops whatever the output does not need, unused inputs apart."""
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
