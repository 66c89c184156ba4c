"""Finds the latent: the one narrow value of which every head's keys and values are affine functions."""

import math
from collections.abc import Sequence

import sympy
from torch.fx import Node

from mixpass.patterns.graph import (
    MATMULS,
    MOVES,
    Refusal,
    Size,
    ancestors,
    aten,
    inputs,
    is_float_cast,
    numel,
    op,
    op_name,
    operand,
    shape,
    varies,
)

PROJECTIONS = {aten.mm, aten.bmm, aten.addmm}


def _keeps_order(move: Node) -> bool:
    if op(move) is aten.permute:
        source = shape(operand(move))
        dims = [dim % len(source) for dim in operand(move, 1) if source[dim] != 1]
        return dims == sorted(dims)
    return op(move) is aten.reshape or numel(move) == numel(operand(move))


def _is_affine(node: Node, rows: Size) -> bool:
    """Whether each of the node's `rows` is one and the same affine function of that row of its varying inputs."""
    if is_float_cast(node):
        return True
    if op(node) in MOVES:
        return _keeps_order(node)
    if sympy.expand(math.prod(shape(node)[:-1]) - rows) != 0:
        return False
    fixed = [source for source in inputs(node) if not varies(source)]
    if op(node) in PROJECTIONS:
        *bias, row, weight = node.args
        shared = op(node) is not aten.bmm or shape(node)[0] == 1
        return varies(row) and not varies(weight) and shared and not node.kwargs and all(map(_is_row, bias))
    if not all(map(_is_row, fixed)) or any(shape(source) != shape(node) for source in inputs(node) if varies(source)):
        return False
    if op(node) in (aten.add, aten.sub):
        return not node.kwargs
    if op(node) is aten.mul:
        return not all(map(varies, node.args))
    return op(node) is aten.div and not varies(operand(node, 1)) and not node.kwargs


def _is_row(node: object) -> bool:
    return isinstance(node, Node) and not varies(node) and all(extent == 1 for extent in shape(node)[:-1])


def find_latent(projected: Sequence[Node], rows: Size) -> Node:
    """The last node that all of `projected` are computed from, each through at least one matmul."""
    frontier = dict.fromkeys(projected, False)  # node -> whether a matmul lies between it and every use
    while len(frontier) > 1 or not all(frontier.values()):
        node = max(frontier)
        if not _is_affine(node, rows):
            raise Refusal(
                node,
                "its keys and values are not linear up-projections of one latent, as in DeepSeek-style attention: "
                f"each head's pass through {op_name(node)}",
            )
        behind_matmul = frontier.pop(node) or op(node) in PROJECTIONS
        for source in filter(varies, inputs(node)):
            frontier[source] = frontier.get(source, True) and behind_matmul
    (latent,) = frontier
    while op(latent) in MOVES and _is_affine(latent, rows):
        latent = operand(latent)
    return latent


def check_is_latent(latent: Node, queries: Sequence[Node]) -> None:
    """In ordinary attention, too, keys and values are projections of one value: the one that gives the queries."""

    def stop(node: Node) -> bool:
        return node <= latent or (op(node) in MATMULS and all(map(varies, node.args)))

    if latent in ancestors(queries, stop):
        raise Refusal(latent, "its keys and values come straight from the hidden state, not from a low-rank latent")
