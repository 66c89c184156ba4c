"""Makes the tokens' positions an input. The traced forward counts them from 0; in a packed step it cannot."""

import torch
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, mark_varying, replace
from mixpass.patterns.elements import position_offset
from mixpass.patterns.graph import Size, arguments, aten, dynamic_dims, op, operand, shape, value, varies


def _from_positions(build: Builder, node: Node, positions: Node, length: Size) -> Node | None:
    if (offset := position_offset(node, length)) is not None:
        counted = build(aten.add.Tensor, positions, offset) if offset else positions
        return build.reshape(build.cast(counted, value(node).dtype), *shape(node))
    if op(node) is aten.slice and not dynamic_dims(operand(node)):
        named = arguments(node)
        if shape(node)[named["dim"]] == length and not named["start"] and named["step"] == 1:
            return build(aten.index_select.default, operand(node), named["dim"], positions)  # a table's first rows
    return None


def feed_positions(graph: Graph, positions: Node) -> None:
    build = Builder(graph)
    (length,) = shape(positions)
    for node in reversed(list(graph.nodes)):
        if node.op != "call_function":
            continue
        if not node.users:
            graph.erase_node(node)
        elif not varies(node) and isinstance(value(node), torch.Tensor):
            with build.before(node):
                fed = _from_positions(build, node, positions, length)
            if fed is not None:
                replace(node, fed)
    mark_varying(graph)
