"""Joins the linear layers that read one input, such as gate and up, into one call. No weight is copied."""

import operator
from collections import defaultdict

from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.patterns.graph import aten, op, operand, shape, value


def _input(linear: Node) -> tuple[object, ...]:
    """Each layer flattens the input for itself."""
    x = operand(linear)
    return operand(x) if op(x) is aten.reshape else x, shape(x), linear.meta.get("layer")


def fuse_linears(graph: Graph) -> None:
    groups: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=ops.linear):
        # A computed weight, such as a dequantised one, should not be alive sooner than it is now.
        if all(source is None or source.op == "placeholder" for source in (operand(node, 1), operand(node, 2))):
            groups[_input(node)].append(node)
    build = Builder(graph)
    for members in (sorted(group) for group in groups.values() if len(group) > 1):
        weights, biases = ([operand(node, position) for node in members] for position in (1, 2))
        with build.before(members[0]):
            joined = build(ops.linears, operand(members[0]), weights, biases, example=list(map(value, members)))
            results = [build(operator.getitem, joined, at, example=value(node)) for at, node in enumerate(members)]
        for node, result in zip(members, results, strict=True):
            replace(node, result)
    prune(graph)
