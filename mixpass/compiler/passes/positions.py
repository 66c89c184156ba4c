"""Makes the tokens' positions an input. The traced forward counts them from 0; in a packed step it cannot."""

import torch
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, mark_varying, replace
from mixpass.compiler.context import Context
from mixpass.patterns.elements import counting
from mixpass.patterns.graph import arguments, aten, dynamic_dims, op, operand, shape, value, varies


def _from_counter(build: Builder, node: Node, counter: Node) -> Node | None:
    (length,) = shape(counter)
    if (found := counting(node, length)) is not None:
        first, step = found
        counted = build(aten.mul.Tensor, counter, step) if step != 1 else counter
        counted = build(aten.add.Tensor, counted, first) if first else counted
        return build.reshape(build.cast(counted, value(node).dtype), *shape(node))
    if op(node) is aten.slice and not dynamic_dims(operand(node)):
        named = arguments(node)
        if shape(node)[named["dim"]] == length and not named["start"] and named["step"] == 1:
            return build(aten.index_select.default, operand(node), named["dim"], counter)  # a table's first rows
    return None


def feed_positions(graph: Graph, context: Context) -> int:
    counters = [context.positions, *context.paging.counters]  # They number the tokens, and the groups of each size.
    build, matches = Builder(graph), 0
    for node in reversed(list(graph.nodes)):
        if node.op != "call_function":
            continue
        if not node.users:
            graph.erase_node(node)
        elif not varies(node) and isinstance(value(node), torch.Tensor):
            with build.before(node):
                fed = next(filter(None, (_from_counter(build, node, counter) for counter in counters)), None)
            if fed is not None:
                replace(node, fed)
                matches += 1
    mark_varying(graph)
    return matches
