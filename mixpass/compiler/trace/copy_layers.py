"""Fills in the layers that were not traced with copies of the identical layer that was."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from mixpass.patterns.graph import Scope, line_of, op, operand


@dataclass(frozen=True)
class TracedLayer:
    """Two `opaque` markers: `entry` lists the layer's arguments and weights, and `exit` its results."""

    path: str
    entry: Node
    exit: Node


def copy_layer(graph: Graph, stub: Node, path: str, original: TracedLayer, weights: Sequence[Node] = ()) -> None:
    """Replaces `stub`, the marker that holds a skipped layer's arguments, with a copy of `original`'s nodes."""
    copies = dict(zip(operand(original.entry), [*operand(stub), *weights], strict=True))
    node = original.entry.next
    with graph.inserting_before(stub):
        while node is not original.exit:
            copy = copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
            if (scope := node.meta.get("scope")) is not None:
                own = path + scope.removeprefix(original.path) if f"{scope}.".startswith(f"{original.path}.") else scope
                copy.meta.update(scope=Scope(own, line_of(scope)), layer=path)
            node = node.next
    for result in stub.users:
        if op(result) is operator.getitem:
            source = operand(original.exit)[operand(result, 1)]
            result.replace_all_uses_with(copies.get(source, source))
