"""Recognises linear layers, grouped ones, and experts: a linear layer whose weight each row picks for itself."""

from dataclasses import dataclass

from torch.fx import Node

from mixpass.patterns.graph import aten, dynamic_dims, op, operand, shape, value, varies

GATHERS = (aten.index, aten.index_select)


@dataclass(frozen=True)
class LinearMatch:
    x: Node  # [rows, in]
    weight: Node  # [out, in]
    bias: Node | None  # [out]


@dataclass(frozen=True)
class GroupedMatch:
    x: Node  # [groups, rows, in]
    weight: Node  # [groups * out, in]


@dataclass(frozen=True)
class ExpertsMatch:
    x: Node  # [rows, in], with one more axis of size 1
    weight: Node  # [experts, out, in], or [experts, in, out] if `transposed`
    experts: Node  # [rows]
    transposed: bool


def match_linear(node: Node) -> LinearMatch | None:
    if op(node) not in (aten.mm, aten.addmm) or node.kwargs:
        return None
    x, transposed = operand(node, -2), operand(node, -1)
    bias = operand(node) if op(node) is aten.addmm else None
    if not varies(x) or varies(transposed) or op(transposed) is not aten.permute:
        return None
    weight = operand(transposed)
    if list(operand(transposed, 1)) != [1, 0] or value(weight).stride(1) != 1:
        return None
    return LinearMatch(x, weight, bias) if bias is None or shape(bias) == shape(weight)[:1] else None


def match_grouped(node: Node) -> GroupedMatch | None:
    """A batched matmul in which each group of inputs has its own rows of one weight."""
    if op(node) is not aten.bmm:
        return None
    x, transposed = operand(node), operand(node, 1)
    if not varies(x) or varies(transposed) or dynamic_dims(transposed) or op(transposed) is not aten.permute:
        return None
    stack = operand(transposed)
    if list(operand(transposed, 1)) != [0, 2, 1] or op(stack) is not aten.reshape:
        return None
    weight, (groups, outputs, inputs) = operand(stack), shape(stack)
    fits = shape(weight) == (groups * outputs, inputs) and value(weight).stride(1) == 1
    return GroupedMatch(x, weight) if fits else None


def match_experts(node: Node) -> ExpertsMatch | None:
    """A batched matmul of one vector a row with a weight gathered for that row."""
    if op(node) is not aten.bmm:
        return None
    for side in (0, 1):
        gathered, x = operand(node, side), operand(node, 1 - side)
        if op(gathered) is aten.index and shape(x)[2 - side] == 1:
            weight, (experts, *others) = operand(gathered), operand(gathered, 1)
            if not (others or varies(weight) or dynamic_dims(weight)) and experts and shape(experts) == shape(x)[:1]:
                return ExpertsMatch(x, weight, experts, transposed=bool(side))
    return None


def gathers_experts(node: Node) -> bool:
    """Whether it copies a whole matrix of a stack of weights for each token."""
    return op(node) in GATHERS and varies(node) and not varies(operand(node)) and value(operand(node)).ndim > 2
