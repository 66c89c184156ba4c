"""Cuts the graph at its layers and at the ops that see the whole step, into pieces that like layers share.

A piece is token-wise and has one symbolic size, so one compiled version serves every step. The ops between pieces
run as they are: the cache never enters a compiled graph, and the mix of a step is no compile-time matter.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from mixpass import ops, sparse_ops
from mixpass.compiler.trim_logits import keep_rows, with_embeddings
from mixpass.patterns.graph import (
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

BETWEEN_PIECES = {
    ops.split_attention,
    sparse_ops.select_keys,
    sparse_ops.group_tokens,
    operator.call,
    with_embeddings,
    keep_rows,
}


def runs_between_pieces(node: Node) -> bool:
    return node.target in BETWEEN_PIECES


def _outside(node: Node) -> bool:
    return runs_between_pieces(node) or (op(node) is operator.getitem and runs_between_pieces(operand(node)))


@dataclass(frozen=True)
class Operand:
    """An input of a piece. Along `token_dim` it has `shape[token_dim]` entries for each token, and it is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    token_dim: int | None
    stride: tuple[int, ...] | None  # of a weight


@dataclass(frozen=True)
class Piece:
    code: str
    operands: tuple[Operand, ...]
    in_layer: bool
    module: GraphModule = field(compare=False)


@dataclass(frozen=True)
class Partition:
    """`main(step, weights, derived, caches, pieces, calls, modules)` runs a step; `derive(weights)` gives `derived`."""

    main: GraphModule
    derive: GraphModule
    pieces: list[Piece]


def _per_token(extent: Any) -> int:
    return int(sympy.sympify(extent).as_coeff_Mul()[0])


def _operand(node: Node) -> Operand:
    fake = value(node)
    stride = None if varies(node) else tuple(fake.stride())
    return Operand(
        tuple(map(_per_token, shape(node))), fake.dtype, fake.device, next(iter(dynamic_dims(node)), None), stride
    )


def _copy(graph: Graph, node: Node, lookup: Callable[[Node], Any]) -> Node:
    """A copy with a name of its own, so that the code of like layers is equal."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lookup)
    return graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]


def _piece(members: list[Node], results: list[Node], positions: Node) -> tuple[Piece, list[Node]]:
    """What depends on weights and sizes alone is computed again in each piece that needs it."""
    own = set(members)
    body = ancestors(members, stop=lambda node: varies(node) and node not in own)
    nodes = sorted(node for node in body if node.op != "placeholder" and (node in own or not varies(node)))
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
    module = GraphModule({}, graph)
    return Piece(module.code, tuple(map(_operand, sources)), bool(members[0].meta.get("layer")), module), sources


class _Assembler:
    def __init__(self, positions: Node) -> None:
        self.positions = positions
        self.main, self.derive = Graph(), Graph()
        names = ("step", "weights", "derived", "caches", "pieces", "calls", "modules")
        self.roots = {name: self.main.placeholder(name) for name in names}
        self.weights = self.derive.placeholder("weights")
        self.known: dict[Node, Node] = {}
        self.derived: dict[Node, Node] = {}
        self.exported: list[Node] = []
        self.pieces: list[Piece] = []

    def _entry(self, root: str, key: Any) -> Node:
        return self.roots[root] if key is None else self.main.call_function(operator.getitem, (self.roots[root], key))

    def _derived(self, node: Node) -> Node:
        if node not in self.derived:
            if node.op == "placeholder":
                self.derived[node] = self.derive.call_function(operator.getitem, (self.weights, node.meta["source"][1]))
            else:
                self.derived[node] = _copy(self.derive, node, self._derived)
        return self.derived[node]

    def lookup(self, node: Node) -> Node:
        if node in self.known:
            return self.known[node]
        if node.op == "placeholder":
            self.known[node] = self._entry(*node.meta["source"])
        elif any(map(dynamic_dims, ancestors([node]))):
            self.add_piece([node], [node])
        else:
            self.exported.append(self._derived(node))
            self.known[node] = self._entry("derived", len(self.exported) - 1)
        return self.known[node]

    def add_piece(self, members: list[Node], results: list[Node]) -> None:
        piece, sources = _piece(members, results, self.positions)
        if piece not in self.pieces:
            self.pieces.append(piece)
        function = self._entry("pieces", self.pieces.index(piece))
        call = self.main.call_function(operator.call, (function, *map(self.lookup, sources)))
        for index, result in enumerate(results):
            self.known[result] = self.main.call_function(operator.getitem, (call, index))


def _segment(node: Node) -> tuple[bool, str | None, Any]:
    """Equal for neighbours that belong in one piece: those of one layer, with rows for the same tokens or groups."""
    if _outside(node):
        return True, None, None
    fake = value(node) if isinstance(value(node), Tensor) else value(node)[0]
    lengths = (size(extent) for extent in fake.shape if not isinstance(size(extent), int))
    return False, node.meta.get("layer"), next(lengths).as_coeff_Mul()[1]


def partition(graph: Graph, positions: Node) -> Partition:
    assembler = _Assembler(positions)
    work = [node for node in graph.nodes if node.op == "call_function" and (varies(node) or _outside(node))]
    for (outside, *_), run in itertools.groupby(work, key=_segment):
        members = list(run)
        if outside:
            for node in members:
                assembler.known[node] = _copy(assembler.main, node, assembler.lookup)
        else:
            own = set(members)
            results = [node for node in members if isinstance(value(node), Tensor) and not own.issuperset(node.users)]
            assembler.add_piece(members, results)
    assembler.main.output(torch.fx.map_arg(graph.output_node().args[0], assembler.lookup))
    assembler.derive.output(assembler.exported)
    return Partition(GraphModule({}, assembler.main), GraphModule({}, assembler.derive), assembler.pieces)
