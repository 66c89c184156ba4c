"""Joins the linear layers that read one input, such as gate and up, into one call. No weight is copied."""

import operator
from collections import defaultdict
from typing import NamedTuple

from torch.fx import Graph, Node

from mixpass import ops
from mixpass.compiler.builder import Builder, prune, replace
from mixpass.compiler.context import Context
from mixpass.kernels.weights import PLAIN
from mixpass.patterns.graph import arguments, aten, op, operand, shape, value
from mixpass.patterns.linear import match_linear

# On a GPU, a larger plain weight stays with cuBLAS: beside reading it, a launch costs next to nothing.
MOST_PLAIN_BYTES = 64 << 20


class _Linear(NamedTuple):
    x: Node
    weight: Node
    scales: Node | None
    form: str
    bias: Node | None
    result: Node


def _linear(node: Node, backend: str) -> _Linear | None:
    if node.target is ops.dense_matmul:
        call = arguments(node)
        (weight,), (scales,), (bias,) = call["weights"], call["scales"], call["biases"]
        return _Linear(call["x"], weight, scales, call["formats"], bias, next(iter(node.users)))
    if backend == "triton" and (plain := match_linear(node)):
        weight = value(plain.weight)
        if weight.itemsize == 2 and weight.nbytes <= MOST_PLAIN_BYTES:  # No tensor core computes in fp32.
            return _Linear(plain.x, plain.weight, None, str(PLAIN), plain.bias, node)
    return None


def fuse_linears(graph: Graph, context: Context) -> int:
    groups: dict[tuple[object, ...], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        linear = _linear(node, context.backend)
        # A computed weight should not be alive sooner than it is now.
        if linear and all(each.op == "placeholder" for each in (linear.weight, linear.scales, linear.bias) if each):
            source = operand(linear.x) if op(linear.x) is aten.reshape else linear.x  # Each flattens it anew.
            groups[source, shape(linear.x), node.meta.get("layer")].append(node)
    build, joined = Builder(graph), [group for group in groups.values() if len(group) > 1]
    for members in joined:
        # They are read again, since one group's result may be the next one's input.
        linears = filter(None, (_linear(node, context.backend) for node in members))
        xs, weights, scales, forms, biases, olds = map(list, zip(*linears, strict=True))
        operands, examples = (xs[0], weights, scales, ",".join(forms), biases), list(map(value, olds))
        with build.before(members[0]):
            call = build(ops.dense_matmul, *operands, context.backend, example=examples)
            results = [build(operator.getitem, call, at, example=example) for at, example in enumerate(examples)]
        for old, result in zip(olds, results, strict=True):
            replace(old, result)
    prune(graph)
    return len(joined)
