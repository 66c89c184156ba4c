"""Finds the latent: the one narrow value of which every head's keys and values are affine functions."""

import math
from collections.abc import Collection, Sequence

import sympy
from torch.fx import Node

from mixpass.patterns.graph import (
    MATMULS,
    MOVES,
    Refusal,
    Size,
    ancestors,
    aten,
    called,
    inputs,
    is_float_cast,
    numel,
    op,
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
    if op(node) not in (*PROJECTIONS, aten.add, aten.sub, aten.mul, aten.div):
        return False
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
    return not varies(operand(node, 1)) and not node.kwargs


def _is_row(node: object) -> bool:
    return isinstance(node, Node) and not varies(node) and all(extent == 1 for extent in shape(node)[:-1])


def not_linear(node: Node) -> Refusal:
    return Refusal(
        node,
        f"its keys and values are not linear up-projections of one latent: each head's pass through {called(node)}",
    )


def find_latent(projected: Sequence[Node], rows: Size) -> Node:
    """The last node that all of `projected` are computed from, each through at least one matmul."""
    frontier = dict.fromkeys(projected, False)  # node -> whether a matmul lies between it and every use
    while len(frontier) > 1 or not all(frontier.values()):
        node = max(frontier)
        if not _is_affine(node, rows):
            raise not_linear(node)
        behind_matmul = frontier.pop(node) or op(node) in PROJECTIONS
        for source in filter(varies, inputs(node)):
            frontier[source] = frontier.get(source, True) and behind_matmul
    (latent,) = frontier
    while op(latent) in MOVES and _is_affine(latent, rows):
        latent = operand(latent)
    return latent


def projected_inputs(leaf: Node, rows: Size) -> list[Node]:
    """The operands of the last matmuls on the way to `leaf`, which must be affine in them."""
    nodes = sorted(
        filter(varies, ancestors([leaf], lambda node: op(node) in PROJECTIONS or not _is_affine(node, rows)))
    )
    for node in nodes:
        if not _is_affine(node, rows):
            raise not_linear(node)
    if not nodes:
        raise not_linear(leaf)
    return [operand(node, -2) for node in nodes if op(node) in PROJECTIONS]


def is_batched_projection(node: Node, rows: Size, width: int) -> bool:
    """Whether it multiplies each of several latents [latents, rows, rank] by a weight of its own."""
    return op(node) is aten.bmm and shape(node)[1:] == (rows, width) and list(map(varies, node.args)) == [True, False]


def nearest_projections(leaves: Sequence[Node]) -> list[Node]:
    """The operands of the last matmuls with weights on the way to `leaves`, whatever is done after them."""
    nodes = ancestors(leaves, lambda node: op(node) in PROJECTIONS or not varies(node))
    return [operand(node, -2) for node in sorted(nodes) if op(node) in PROJECTIONS and varies(operand(node, -2))]


def has_bias(leaves: Sequence[Node], latents: Collection[Node]) -> bool:
    """Whether the affine way from `latents` to `leaves` adds a constant."""
    way = ancestors(leaves, lambda node: node in latents or not varies(node)).difference(latents)
    adds = (node for node in way if varies(node) and op(node) in (aten.add, aten.sub, aten.addmm))
    return any(op(node) is aten.addmm or not all(map(varies, node.args)) for node in adds)


def is_hidden_state(latent: Node, queries: Sequence[Node]) -> bool:
    """In ordinary attention, too, keys and values are projections of one value: the one that gives the queries."""

    def stop(node: Node) -> bool:
        return node <= latent or (op(node) in MATMULS and all(map(varies, node.args)))

    return latent in ancestors(queries, stop)


def check_is_latent(latent: Node, queries: Sequence[Node]) -> None:
    if is_hidden_state(latent, queries):
        raise Refusal(latent, "its keys and values come straight from the hidden state, not from a low-rank latent")
