"""Cuts the graph at its layers and at the ops that see the whole step, into subgraphs that identical layers share.

A subgraph is token-wise and has one symbolic size, so one compiled version serves every step. The ops between subgraphs
run as they are: the cache never enters a compiled graph, and the mix of a step is no compile-time matter.
"""

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from mixpass import ops
from mixpass.compiler.lowering.place import relocate, to_device
from mixpass.compiler.step_ops import sees_whole_step
from mixpass.patterns.graph import (
    COLLECTIVES,
    ancestors,
    aten,
    dynamic_dims,
    inputs,
    is_size,
    op,
    operand,
    shape,
    size,
    value,
    varies,
)
from mixpass.patterns.tokenwise import token_dim

LOOKUPS = (aten.index, aten.index_select, aten.gather, aten.embedding)


def _mark_lookups(indices: Node) -> None:
    """A position may lie past a table's end. ATen raises then, where Inductor's kernel would abort the process."""
    for user in indices.users:
        if op(user) in LOOKUPS:
            user.meta["may_raise"] = True
        if isinstance(result := user.meta.get("val"), Tensor) and result.dtype in (torch.int32, torch.int64):
            _mark_lookups(user)


def _is_read_whole(weight: Node) -> bool:
    """Whether steps read it as it is. One that only enters another weight, such as DoRA's norm, is not kept."""
    return any(varies(user) or (len(inputs(user)) == 1 and _is_read_whole(user)) for user in weight.users)


def _outside(node: Node) -> bool:
    source = operand(node) if op(node) is operator.getitem else node
    return sees_whole_step(source) or op(source) in COLLECTIVES or "may_raise" in node.meta


@dataclass(frozen=True)
class Operand:
    """A contiguous input of a subgraph. Along `token_dim` it has `shape[token_dim]` entries for each token."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    token_dim: int | None
    stride: tuple[int, ...] | None  # of a weight


@dataclass(frozen=True)
class Subgraph:
    code: str
    operands: tuple[Operand, ...]
    in_layer: bool
    module: GraphModule = field(compare=False)


@dataclass(frozen=True)
class Partition:
    """`main(step, weights, derived, caches, subgraphs, calls, modules)` runs a step; `derive` gives `derived`.

    `derive(weights, dequantize)` calls its second argument in place of `ops.dequantize`.
    `main` calls each offloaded entry of `weights` to read it, and holds at most `most_loaded` bytes of them at once.
    A subgraph's call has its `subgraph` and the symbol of its `length` in `meta`, and each result has its `operand`.
    """

    main: GraphModule
    derive: GraphModule
    subgraphs: list[Subgraph]
    most_loaded: dict[torch.device, int] = field(default_factory=dict)


def _per_token(extent: Any) -> int:
    return int(sympy.sympify(extent).as_coeff_Mul()[0])


def _operand(node: Node, first_device: torch.device, own_device: torch.device) -> Operand:
    fake = value(node)
    device = own_device if fake.device == first_device else fake.device
    stride = None if varies(node) else tuple(fake.stride())
    return Operand(tuple(map(_per_token, shape(node))), fake.dtype, device, token_dim(node), stride)


def _copy(graph: Graph, node: Node, lookup: Callable[[Node], Any]) -> Node:
    """A copy with a name of its own, so that the code of identical layers is equal."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lookup)
    return graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]


def _cut(members: list[Node], results: list[Node], positions: Node) -> tuple[Graph, list[Node]]:
    """What depends on weights and sizes alone is recomputed in each subgraph that needs it, unless it is hoisted."""
    own = set(members)

    def given(node: Node) -> bool:
        return node.op == "placeholder" or (node not in own and (varies(node) or "hoisted" in node.meta))

    nodes = sorted(node for node in ancestors(members, stop=given) if not given(node))
    computed = set(nodes)
    sources = list(dict.fromkeys(source for node in nodes for source in inputs(node) if source not in computed))
    if not any(map(dynamic_dims, sources)):
        sources.append(positions)
    graph = Graph()
    copies: dict[Any, Any] = {source: graph.placeholder(f"x{index}") for index, source in enumerate(sources)}
    ruler = next(source for source in sources if dynamic_dims(source))
    dim = dynamic_dims(ruler)[0]
    length = graph.call_function(aten.sym_size.int, (copies[ruler], dim))
    if (per_token := _per_token(shape(ruler)[dim])) > 1:
        length = graph.call_function(operator.floordiv, (length, per_token))

    def lookup(node: Node) -> Any:
        if not is_size(node):
            return copies[node]
        count = _per_token(size(node))
        return length if count == 1 else graph.call_function(operator.mul, (length, count))

    for node in nodes:
        copies[node] = _copy(graph, node, lookup)
    graph.output(tuple(graph.call_function(aten.contiguous.default, (copies[result],)) for result in results))
    return graph, sources


Copies = dict[tuple[Node, torch.device], Node]


class _Assembler:
    """`lookup` gives a node's value in `main`, on the device of the ops that were last `enter`ed."""

    def __init__(self, graph: Graph, positions: Node) -> None:
        self.positions = positions
        self.main, self.derive = Graph(), Graph()
        names = ("step", "weights", "derived", "caches", "subgraphs", "calls", "modules")
        self.roots = {name: self.main.placeholder(name) for name in names}
        self.weights = self.derive.placeholder("weights")
        self.dequantize = self.derive.placeholder("dequantize", default_value=None)
        self.first_device = self.device = value(positions).device
        self.spread = any(node.meta.get("device", self.device) != self.device for node in graph.nodes)
        self.layer: str | None = None
        self.homes: dict[Node, torch.device] = {}
        self.known: Copies = {}
        self.derived: Copies = {}
        self.loaded: Copies = {}  # from this layer's offloaded weights: `main` frees each value after its last use
        self.most_loaded: dict[torch.device, int] = {}
        self.exported: list[Node] = []
        self.subgraphs: list[Subgraph] = []
        self.numbers: dict[Hashable, int] = {}

    def enter(self, node: Node) -> None:
        self.device = node.meta.get("device", self.first_device)
        if node.meta.get("layer") != self.layer:
            self.layer, self.loaded = node.meta.get("layer"), {}

    def define(self, node: Node, result: Node) -> None:
        self.known[node, self.device], self.homes[node] = result, self.device

    def _entry(self, root: str, key: Any) -> Node:
        return self.roots[root] if key is None else self.main.call_function(operator.getitem, (self.roots[root], key))

    def _from_weights(self, node: Node, weights: Node, copies: Copies) -> Node:
        graph, key = weights.graph, (node, self.device)
        if key in copies:
            return copies[key]
        if node.op != "placeholder":
            copy = _copy(graph, node, lambda source: self._from_weights(source, weights, copies))
            relocate(copy, self.first_device, self.device)
            if copy.target is ops.dequantize and graph is self.derive and _is_read_whole(node):
                copy.target, copy.args = operator.call, (self.dequantize, *copy.args)
        else:
            copy = graph.call_function(operator.getitem, (weights, node.meta["source"][1]))
            if node.meta.get("offloaded"):
                copy = graph.call_function(operator.call, (copy, self.device))
            elif self.spread:
                copy = graph.call_function(to_device, (copy, self.device))
        copies[key] = copy
        return copy

    def _load(self, node: Node) -> Node:
        result = self._from_weights(node, self.roots["weights"], self.loaded)
        held = sum(value(each).nbytes for each, at in self.loaded if each.meta.get("offloaded") and at == self.device)
        self.most_loaded[self.device] = max(held, self.most_loaded.get(self.device, 0))
        return result

    def lookup(self, node: Node) -> Node:
        key = node, self.device
        root, name = node.meta["source"] if node.op == "placeholder" else (None, None)
        if key in self.known:
            return self.known[key]
        if node in self.homes:
            self.known[key] = self.main.call_function(to_device, (self.known[node, self.homes[node]], self.device))
        elif root == "step" and name is not None:
            self.known[node, self.first_device], self.homes[node] = self._entry(root, name), self.first_device
            return self.lookup(node)
        elif root and not (root == "weights" and (self.spread or node.meta.get("offloaded"))):
            self.known[key] = self._entry(root, name)
        elif any(map(dynamic_dims, sources := ancestors([node]))):
            self.add_subgraph([node], [node])
        elif any(source.meta.get("offloaded") for source in sources):
            return self._load(node)
        else:
            self.exported.append(self._from_weights(node, self.weights, self.derived))
            self.known[key] = self._entry("derived", len(self.exported) - 1)
        return self.known[key]

    def add_subgraph(self, members: list[Node], results: list[Node]) -> None:
        graph, sources = _cut(members, results, self.positions)
        for node in graph.nodes:
            relocate(node, self.first_device, self.device)
        operands = tuple(_operand(source, self.first_device, self.device) for source in sources)
        in_layer = any(member.meta.get("layer") for member in members)
        # Generating code is the slowest part, so equal subgraphs are recognised by their nodes.
        key = tuple((node.target, repr(node.args), repr(node.kwargs)) for node in graph.nodes), operands, in_layer
        if self.numbers.setdefault(key, len(self.subgraphs)) == len(self.subgraphs):
            module = GraphModule({}, graph)
            self.subgraphs.append(Subgraph(module.code, operands, in_layer, module))
        function = self._entry("subgraphs", self.numbers[key])
        call = self.main.call_function(operator.call, (function, *map(self.lookup, sources)))
        lengths = (shape(source)[dim].as_coeff_Mul()[1] for source in sources for dim in dynamic_dims(source))
        call.meta.update(subgraph=self.subgraphs[self.numbers[key]], length=next(lengths))
        for index, result in enumerate(results):
            self.define(result, part := self.main.call_function(operator.getitem, (call, index)))
            part.meta["operand"] = _operand(result, self.first_device, self.device)


def _segment(node: Node, by_layer: bool) -> tuple[Any, ...]:
    """Equal for neighbours that share a subgraph: on one device, and with rows for the same tokens or groups."""
    place = by_layer and node.meta.get("layer"), node.meta.get("device")
    if _outside(node):
        return True, place
    fake = value(node) if isinstance(value(node), Tensor) else value(node)[0]
    lengths = (size(extent) for extent in fake.shape if not isinstance(size(extent), int))
    return False, place, next(lengths).as_coeff_Mul()[1]


def partition(graph: Graph, positions: Node) -> Partition:
    _mark_lookups(positions)
    assembler = _Assembler(graph, positions)
    work = [node for node in graph.nodes if node.op == "call_function" and (varies(node) or _outside(node))]
    # Cutting at layers leaves fewer subgraphs to compile, and bounds the offloaded weights that are loaded at once. On
    # a GPU it would cost a launch for each layer, whose last residual add cannot then join the next norm.
    by_layer = assembler.device.type != "cuda" or any(node.meta.get("offloaded") for node in graph.nodes)
    for (outside, *_), run in itertools.groupby(work, key=lambda node: _segment(node, by_layer)):
        members = list(run)
        assembler.enter(members[0])
        if outside:
            for node in members:
                assembler.define(node, _copy(assembler.main, node, assembler.lookup))
        else:
            own = set(members)
            results = [node for node in members if isinstance(value(node), Tensor) and not own.issuperset(node.users)]
            assembler.add_subgraph(members, results)
    assembler.enter(graph.output_node())
    assembler.main.output(torch.fx.map_arg(graph.output_node().args[0], assembler.lookup))
    assembler.derive.output(assembler.exported)
    main, derive = GraphModule({}, assembler.main), GraphModule({}, assembler.derive)
    return Partition(main, derive, assembler.subgraphs, assembler.most_loaded)
