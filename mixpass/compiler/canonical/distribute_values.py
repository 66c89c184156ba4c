"""Moves what is done to attention's probabilities, if it treats all keys alike, behind the matmul with the values.

Differential attention's `(a - lambda * b) @ v` becomes `a @ v - lambda * (b @ v)`, and `(gate * a) @ v` becomes
`gate * (a @ v)`. Each softmax then goes straight into a matmul.
"""

import math
from typing import Any

from torch.fx import Node

from mixpass.compiler.builder import Builder, replace
from mixpass.patterns.graph import MATMULS, aten, is_float_cast, op, operand, shape, value

LINEAR = (aten.reshape, aten.select, aten._to_copy, aten.add, aten.sub, aten.mul, aten.div)


def _is_same_for_all_keys(factor: Any) -> bool:
    return not isinstance(factor, Node) or (hasattr(value(factor), "shape") and shape(factor)[-1:] in ((), (1,)))


def _weighted(build: Builder, weights: Node, values: Node) -> Node | None:
    """`weights @ values`, where both have the same leading axes. None if that cannot be distributed."""
    kind, (*outer, queries, keys), width = op(weights), shape(weights), shape(values)[-1]
    if kind is aten._softmax:
        rows = build.reshape(build.cast(weights, value(values).dtype), math.prod(outer), queries, keys)
        weighted = build(aten.bmm.default, rows, build.reshape(values, math.prod(outer), keys, width))
        return build.reshape(weighted, *outer, queries, width)
    if is_float_cast(weights):
        return _weighted(build, operand(weights), values)
    if kind is aten.reshape and shape(source := operand(weights))[-2:] == (queries, keys):
        out = _weighted(build, source, build.reshape(values, *shape(source)[:-2], keys, width))
        return out and build.reshape(out, *outer, queries, width)
    if kind is aten.select and (dim := operand(weights, 1) % (len(outer) + 3)) <= len(outer):
        values = build.reshape(values, *outer[:dim], 1, *outer[dim:], keys, width)
        values = build(aten.expand.default, values, [*shape(operand(weights))[:-2], keys, width])
        out = _weighted(build, operand(weights), values)
        return out and build.replay(weights, out)
    if kind not in (aten.add, aten.sub, aten.mul, aten.div) or weights.kwargs:
        return None
    sides = [isinstance(side, Node) and not _is_same_for_all_keys(side) for side in weights.args]
    allowed = {aten.mul: ([True, False], [False, True]), aten.div: ([True, False],)}.get(kind, ([True, True],))
    if sides not in allowed:
        return None
    terms = [
        (_weighted(build, side, values) if shape(side) == shape(weights) else None) if is_weights else side  # type: ignore[arg-type]
        for side, is_weights in zip(weights.args, sides, strict=True)
    ]
    return None if None in terms else build(weights.target, *terms)


def distribute_values(softmax: Node) -> None:
    reached, pending = set[Node](), [softmax]
    while pending:
        fresh = [user for user in pending.pop().users if user not in reached]
        reached.update(fresh)
        pending += [user for user in fresh if op(user) in LINEAR]
    if matmul := min((node for node in reached if op(node) in MATMULS and operand(node) in reached), default=None):
        build = Builder(softmax.graph, reuse=True)  # so that two selections from one softmax share its matmul
        with build.before(matmul):
            if out := _weighted(build, operand(matmul), operand(matmul, 1)):
                replace(matmul, build.cast(out, value(matmul).dtype))
