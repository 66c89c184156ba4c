"""Cuts the main graph into pieces for piecewise CUDA graphs, with attention and the host calls between them.

A piece is a run of subgraphs. It reads and writes only weights and numbered buffers, so its addresses are the same in
every step, whatever runs between two pieces.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from mixpass.compiler.lowering.partition import Operand
from mixpass.patterns.graph import operand

FIXED = ("weights", "derived", "subgraphs")


@dataclass(frozen=True)
class Piece:
    module: GraphModule  # from the `FIXED` arguments of the main graph and the inputs, to the outputs
    inputs: list[int]  # the numbers of their buffers
    outputs: list[int]
    fresh: list[int]  # the places of the inputs that are not in their buffers yet


@dataclass(frozen=True)
class Pieces:
    """`main` takes `run_piece(number, *inputs)` and then the arguments of the main graph that it stands for."""

    main: GraphModule
    pieces: list[Piece]
    buffers: list[Operand]
    whole: bool  # whether one graph can hold an entire step


def _root(node: Any) -> str:
    """The argument of the main graph that the node is, or is an entry of, or nothing."""
    source = operand(node) if node.target is operator.getitem else node
    return source.target if source.op == "placeholder" else ""


def _is_capturable(call: Node, device: torch.device) -> bool:
    operands = list(zip(call.args[1:], call.meta["subgraph"].operands, strict=True))
    rows = [each for source, each in operands if _root(source) not in FIXED]
    rows += [result.meta["operand"] for result in call.users]
    return all(each.device == device for _, each in operands) and all(each.token_dim is not None for each in rows)


def _units(graph: Graph, device: torch.device) -> list[list[Node]]:
    """The work in order. A unit is a run of subgraphs with rows for the same tokens, or any other node alone."""
    units: list[list[Node]] = []
    length = None
    for node in graph.nodes:
        if _root(node):
            continue
        if "subgraph" in node.meta and _is_capturable(node, device):
            if node.meta["length"] != length:
                units.append([])
            length = node.meta["length"]
            units[-1].append(node)
        elif length is not None and node.target is operator.getitem and operand(node) in units[-1]:
            units[-1].append(node)
        else:
            units.append([node])
            length = None
    # The embedding and the head are one launch each, and a buffer for the logits would be large.
    return [part for unit in units for part in ([unit] if _is_piece(unit) else [[node] for node in unit])]


def _is_piece(unit: list[Node]) -> bool:
    return len(unit) > 1 and any(node.meta["subgraph"].in_layer for node in unit if "subgraph" in node.meta)


def _extract(unit: list[Node]) -> tuple[GraphModule, dict[Node, Operand], dict[Node, Operand]]:
    """The unit as a module, with its inputs and its outputs."""
    graph, own = Graph(), set(unit)
    roots = {name: graph.placeholder(name) for name in FIXED}
    calls = (node for node in unit if "subgraph" in node.meta)
    read: Any = (pair for call in calls for pair in zip(call.args[1:], call.meta["subgraph"].operands, strict=True))
    inputs = {source: each for source, each in read if source not in own and _root(source) not in FIXED}
    outputs = {node: node.meta["operand"] for node in unit if not own.issuperset(node.users)}
    copies = {source: graph.placeholder(f"x{at}") for at, source in enumerate(inputs)}

    def lookup(node: Node) -> Node:
        return copies.get(node) or graph.node_copy(node, lambda root: roots[root.name])

    for node in unit:
        copies[node] = graph.node_copy(node, lookup)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule({}, graph), inputs, outputs


class _Buffers:
    """Layers take turns with a few buffers. Integers never share one: its stale padding must hold valid indices."""

    def __init__(self, units: list[list[Node]]) -> None:
        self.operands: list[Operand] = []
        self.numbers: dict[Node, int] = {}
        self._free_after: dict[int, int] = {}
        self._last_use: dict[Node, int] = defaultdict(int)
        for at, unit in reversed(list(enumerate(units))):
            for node in unit:
                # What runs between pieces may return its input, or a view of it.
                until = at if _is_piece(unit) else max(at, self._last_use[node])
                for source in node.all_input_nodes:
                    self._last_use[source] = max(until, self._last_use[source])

    def number(self, node: Node, like: Operand, at: int) -> int:
        if node not in self.numbers:
            free = (number for number, last in self._free_after.items() if last < at and self.operands[number] == like)
            number = self.numbers[node] = next(free, len(self.operands))
            if number == len(self.operands):
                self.operands.append(like)
            if like.dtype.is_floating_point:
                self._free_after[number] = self._last_use[node]
        return self.numbers[node]


def cut_into_pieces(main: Graph, device: torch.device) -> Pieces:
    graph, units, pieces = Graph(), _units(main, device), list[Piece]()
    run_piece, buffers = graph.placeholder("run_piece"), _Buffers(units)
    copies = {node: graph.node_copy(node) for node in main.find_nodes(op="placeholder")}

    def lookup(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, lookup)
        return copies[node]

    for at, unit in enumerate(units):
        if not _is_piece(unit):
            lookup(unit[0])
            continue
        module, inputs, outputs = _extract(unit)
        fresh = [place for place, node in enumerate(inputs) if node not in buffers.numbers]
        read, written = ([buffers.number(node, like, at) for node, like in each.items()] for each in (inputs, outputs))
        call = graph.call_function(operator.call, (run_piece, len(pieces), *map(lookup, inputs)))
        copies |= {node: graph.call_function(operator.getitem, (call, place)) for place, node in enumerate(outputs)}
        pieces.append(Piece(module, read, written, fresh))
    whole = all(
        _is_capturable(node, device) if "subgraph" in node.meta else node.target is not operator.call
        for node in main.nodes
    )
    return Pieces(GraphModule({}, graph), pieces, buffers.operands, whole)
