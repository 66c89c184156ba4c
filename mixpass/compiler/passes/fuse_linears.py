"""Joins the linear layers that read one input, such as gate and up, into one call. No weight is copied."""

import operator
from collections import defaultdict

from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.patterns.graph import arguments, aten, op, operand, shape, value


def _input(linear: Node) -> tuple[object, ...]:
    """A key that is equal for layers with one input, though each flattens it with a reshape of its own."""
    x = operand(linear)
    return operand(x) if op(x) is aten.reshape else x, shape(x), linear.meta.get("layer")


def fuse_linears(graph: Graph, context: object = None) -> int:
    groups: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=ops.dense_matmul):
        # A computed weight should not be alive sooner than it is now.
        if all(source.op == "placeholder" for source in node.all_input_nodes[1:]):
            groups[_input(node)].append(node)
    build = Builder(graph)
    for members in (sorted(group) for group in groups.values() if len(group) > 1):
        calls, examples = list(map(arguments, members)), [value(node)[0] for node in members]
        weights, scales, biases = ([call[name][0] for call in calls] for name in ("weights", "scales", "biases"))
        operands = calls[0]["x"], weights, scales, ",".join(call["formats"] for call in calls), biases
        with build.before(members[0]):
            joined = build(ops.dense_matmul, *operands, calls[0]["backend"], example=examples)
            results = [build(operator.getitem, joined, at, example=example) for at, example in enumerate(examples)]
        for node, result in zip(members, results, strict=True):
            replace(next(iter(node.users)), result)
    prune(graph)
    return sum(len(group) > 1 for group in groups.values())
