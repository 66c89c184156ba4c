"""Finds the rows of a value that end up multiplied by zero, as a token's share of another rank's expert does."""

import math

import torch
from torch.fx import Node

from mixpass.patterns.graph import Size, arguments, aten, op, operand, shape, size, value


def _row_axes(node: Node, rows: Size) -> int | None:
    """How many leading axes number the rows."""
    extents = shape(node)
    return next((count for count in range(1, len(extents) + 1) if size(math.prod(extents[:count])) == rows), None)


def _keeps_rows(user: Node, source: Node, rows: Size, by_row: set[object]) -> bool:
    axes = _row_axes(source, rows)
    if axes is None or not isinstance(user.meta["val"], torch.Tensor):
        return False
    if op(user) is aten.reshape:
        return _row_axes(user, rows) is not None
    if op(user) is aten.slice:
        return bool(arguments(user)["dim"] % value(source).ndim >= axes)
    if user.target in by_row:
        return source is operand(user) and source not in user.args[1:]
    pointwise = op(user) is aten._to_copy or torch.Tag.pointwise in getattr(user.target, "tags", ())
    return pointwise and value(user).ndim == value(source).ndim and shape(user)[:axes] == shape(source)[:axes]


def _zeroed_by(product: Node, source: Node, rows: Size) -> Node | None:
    """The mask [rows], if `product` is `source` times a factor for each row that is 0 where the mask holds."""
    if op(product) is not aten.mul or not all(isinstance(side, Node) for side in product.args):
        return None
    factor, axes = operand(product, int(operand(product) is source)), _row_axes(source, rows)
    if axes is None or shape(factor) != (*shape(source)[:axes], *[1] * (value(source).ndim - axes)):
        return None
    while op(factor) is aten.reshape:
        factor = operand(factor)
    if op(factor) is not aten.masked_fill or isinstance(fill := operand(factor, 2), Node) or fill != 0:
        return None
    mask: Node = operand(factor, 1)
    return mask if shape(mask) == (rows,) else None


def match_idle_rows(node: Node, by_row: set[object]) -> Node | None:
    """A mask of the rows of `node` [rows, width] whose values cannot matter, so long as they are finite.

    The ops `by_row` compute each row of their result from that row of their first argument.
    """
    rows, masks, pending, seen = shape(node)[0], set(), [node], {node}
    while pending:
        source = pending.pop()
        for user in source.users:
            if user.op != "call_function":
                return None
            if mask := _zeroed_by(user, source, rows):
                masks.add(mask)
            elif not _keeps_rows(user, source, rows, by_row):
                return None
            elif user not in seen:
                seen.add(user)
                pending.append(user)
    return mask if len(masks) == 1 and (mask := masks.pop()) < node else None
