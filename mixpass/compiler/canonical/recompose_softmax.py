"""Turns a softmax that is written out, by hand or by Inductor's decompositions, back into one op."""

import math
import operator
from typing import Any

from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, prune, replace
from mixpass.patterns.evaluate import Path
from mixpass.patterns.graph import arguments, aten, op, operand, scalar_factor, shape, uncast, value


def _reduced_dim(node: Any, kinds: tuple[Any, ...], source: Node) -> int | None:
    """The axis along which `node` reduces `source` with one of `kinds`, if it keeps that axis for broadcasting."""
    reduction = uncast(node)
    reduction = operand(reduction) if op(reduction) is aten.reshape else reduction
    if op(reduction) is operator.getitem and operand(reduction, 1) == 0:
        reduction = operand(reduction)
    if op(reduction) not in kinds or uncast(operand(reduction)) is not uncast(source):
        return None
    dims = arguments(reduction).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or []
    if len(dims) != 1:
        return None
    dim = dims[0] % value(source).ndim
    return dim if shape(node) == (*shape(source)[:dim], 1, *shape(source)[dim + 1 :]) else None


def _unshifted(build: Builder, node: Node, dim: int) -> Node:
    """The logits before their maximum was subtracted. Inductor applies the scale after that subtraction."""
    shifted, factor = uncast(node), 1.0
    if (scale := scalar_factor(shifted)) is not None:
        shifted, factor = operand(shifted), scale
    if op(shifted) is not aten.sub or _reduced_dim(operand(shifted, 1), (aten.max, aten.amax), operand(shifted)) != dim:
        return node
    return operand(shifted) if factor == 1 else build(aten.mul.Tensor, operand(shifted), factor)


def _logsumexp_dim(node: Any, logits: Node) -> int | None:
    """The axis along which `node` is logsumexp of `logits`: the op, or `log(sum(exp(logits - shift))) + shift`."""
    log, shift = node.args if op(node) is aten.add and not node.kwargs else (node, None)
    if op(log) is not aten.log or op(total := operand(log)) is not aten.sum or op(operand(total)) is not aten.exp:
        return _reduced_dim(node, (aten.logsumexp,), logits)
    power = operand(total)
    shifted = op(operand(power)) is aten.sub and operand(power).args == (logits, shift) and not operand(power).kwargs
    fits = operand(power) is logits if shift is None else shifted and shape(node) == shape(total)
    return _reduced_dim(total, (aten.sum,), power) if fits else None


def _match_softmax(build: Builder, node: Node) -> tuple[Node, int] | None:
    """If `node` is a decomposed softmax, its logits and axis."""
    if op(node) is aten.exp:
        power = uncast(operand(node))
        if op(power) is aten._log_softmax:
            return operand(power), operand(power, 1)
        if op(power) is aten.sub and not power.kwargs:
            dim = _logsumexp_dim(operand(power, 1), operand(power))
            return None if dim is None else (_unshifted(build, operand(power), dim), dim)
    if op(node) not in (aten.div, aten.mul) or node.kwargs or op(power := uncast(operand(node))) is not aten.exp:
        return None
    total = operand(node, 1)
    if op(node) is aten.mul:
        total = operand(total) if isinstance(total, Node) and scalar_factor(total) == 1 else total
        total = operand(total) if op(total) is aten.reciprocal else None
    dim = _reduced_dim(total, (aten.sum,), power)
    return None if dim is None else (_unshifted(build, operand(power), dim), dim)


def _zeroes_hidden_rows(node: Node) -> bool:
    """`_safe_softmax`, decomposed: `where(not any(not (logits == -inf)), 0, softmax(logits))`."""
    if op(node) is not aten.where or op(softmax := uncast(operand(node, 2))) is not aten._softmax:
        return False
    zeros, test = Path.behind(operand(node, 1)).source, operand(node)
    for kind in (aten.logical_not, aten.any, aten.logical_not):
        test = operand(test) if op(test) is kind else None
    if op(test) is not aten.eq or op(zeros) is not aten.full:
        return False
    return (
        operand(zeros, 1) == 0 and operand(test, 1) == -math.inf and uncast(operand(test)) is uncast(operand(softmax))
    )


def recompose_softmax(graph: Graph) -> None:
    build = Builder(graph)
    for node in list(graph.nodes):
        with build.before(node):
            if _zeroes_hidden_rows(node):  # the fused ops zero those rows too
                replace(node, operand(node, 2))
            elif found := _match_softmax(build, node):
                logits = build.cast(found[0], value(node).dtype)
                replace(node, build(aten._softmax.default, logits, found[1], False))
    prune(graph)
