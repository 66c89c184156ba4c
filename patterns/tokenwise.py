"""Proves that a graph treats each token by itself, which is what makes it right to pack many requests in one row.

Only one size is symbolic, so a value's shape shows which axis holds the tokens. A reshape may merge that axis with
others; the proof then keeps the value's `inner`, the number of entries along the axis that each token owns in a row.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from mixpass.patterns.graph import (
    COLLECTIVES,
    Refusal,
    all_gather,
    arguments,
    aten,
    called,
    dynamic_dims,
    inputs,
    is_size,
    op,
    shape,
    value,
)

KEEP_TOKENS = {aten.permute, aten.expand, aten.clone, aten.repeat, aten.view_as_real, aten.view_as_complex}
ELEMENTWISE = {aten._to_copy, aten.floor_divide, aten.masked_fill, aten.rsub, aten.softplus, aten.log_sigmoid_forward}
ALONG_A_DIM = {
    *(aten.slice, aten.select, aten.cat, aten.flip, aten.roll, aten.glu, aten.slice_scatter),
    *(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.topk, aten.sort, aten.cumsum),
    *(aten._softmax, aten._log_softmax, aten.logsumexp, aten.linalg_vector_norm, aten.var, aten.var_mean, aten.std),
    *(aten.sum, aten.mean, aten.prod, aten.max, aten.min, aten.amax, aten.amin, aten.argmax, aten.argmin),
    *(aten.any, aten.all),
}
BY_AN_INDEX = {aten.sort, aten.index, aten.index_select, aten.gather, aten.scatter, aten.scatter_add}
# For each matmul, where the left and right operands may hold their tokens.
TOKEN_AXES = {2: {(0, None), (None, 1)}, 3: {(0, 0), (1, None), (None, 2)}}
NO_NOISE = "Draw them only `if self.training`."


def token_dim(node: Any) -> int | None:
    return next(iter(dynamic_dims(node)), None) if isinstance(node, Node) else None


def _aligned(sources: list[Node]) -> bool:
    return len({value(source).ndim - dynamic_dims(source)[0] for source in sources}) == 1


def _keeps_tokens_apart(node: Node, carriers: list[Node]) -> bool | None:
    """None for an op that has no rule."""
    kind, named = op(node), arguments(node)
    first, dim = carriers[0], dynamic_dims(carriers[0])[0]
    rank = value(first).ndim
    if kind in KEEP_TOKENS:
        return True
    if kind in COLLECTIVES:  # every rank holds the same tokens in the same rows, and a gather joins along axis 0
        return _per_token(first) == 1 and (kind is not all_gather or dim != 0)
    if kind in ELEMENTWISE or torch.Tag.pointwise in node.target.tags:  # type: ignore[union-attr]
        return _aligned(carriers)
    if kind in ALONG_A_DIM:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        together = all(token_dim(source) == dim for source in inputs(node))
        return together and dim not in [along % rank for along in dims]
    if kind is aten.select_scatter:  # What it writes lacks the axis `dim`, and has the others' sizes.
        return token_dim(node) != named["dim"] % value(node).ndim
    if kind in (aten.mm, aten.bmm, aten.addmm):
        *bias, left, right = map(token_dim, node.args)
        return (left, right) in TOKEN_AXES[value(node).ndim] and bias in ([], [None], [token_dim(node)])
    if kind in (aten.embedding, aten.index_select, aten.index):
        if node.args[0] not in carriers:
            return _aligned(carriers)  # each token looks up its own entry of a table
        indices = named.get("indices") or [None] * (named.get("dim", 0) % rank) + [node.args[-1]]
        return len(carriers) == 1 and (dim >= len(indices) or indices[dim] is None)
    if kind in (aten.native_layer_norm, aten._fused_rms_norm):
        return carriers == [node.args[0]] and dim < rank - len(named["normalized_shape"])
    if kind is aten.constant_pad_nd:
        return not any(named["pad"][2 * (rank - 1 - dim) :][:2])
    if kind in (aten.tril, aten.triu):
        return dim < rank - 2
    return None


def _reads_length(node: Node) -> bool:
    """Whether the number of tokens enters the node's value, rather than only its shape."""
    if op(node) is aten.full:
        return isinstance(node.args[1], Node)
    return op(node) not in (aten.reshape, aten.expand) and any(map(is_size, node.all_input_nodes))


def _per_token(node: Node) -> int | None:
    """How many entries of its token axis a value has for each token, or None if it has no such axis."""
    dims = dynamic_dims(node)
    if not dims:
        return None
    count, length = sympy.sympify(shape(node)[dims[0]]).as_coeff_Mul()
    if len(dims) > 1 or not count.is_Integer or not length.is_Atom | length.is_Function:
        raise _mixes(node)
    return int(count)


class Unproved(Refusal):
    """The op has no rule, or moves rows by an index, which a later op may undo. Its module may still pass a trial."""


def _mixes(node: Node) -> Refusal:
    kind = Unproved if op(node) in BY_AN_INDEX else Refusal
    return kind(node, f"{called(node)} mixes tokens outside attention, so requests cannot share a step")


def _after_reshape(node: Node, source: Node, inner: int) -> int:
    def trailing(side: Node) -> int:
        return math.prod(shape(side)[dynamic_dims(side)[0] + 1 :])

    new_inner, remainder = divmod(inner * trailing(source), trailing(node))
    if remainder or (_per_token(node) or 0) % new_inner:
        raise _mixes(node)
    return new_inner


def prove_tokenwise(graph: Graph, has_contract: Callable[[Node], bool]) -> None:
    """Raises Refusal unless each token's values depend on that token alone.

    Nodes where `has_contract` holds are taken at their word; their operands must list the tokens plainly.
    """
    inner: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op == "output" or is_size(node):
            continue
        carriers = [source for source in inputs(node) if source in inner]
        single = isinstance(node.meta["val"], torch.Tensor)
        if node.op == "placeholder" or has_contract(node):
            if any(inner[source] != 1 for source in carriers):
                raise _mixes(node)
            if not single or dynamic_dims(node):
                inner[node] = 1
            continue
        if _reads_length(node):
            if carriers:
                raise Refusal(node, f"{called(node)} mixes tokens outside attention, or depends on their number")
            raise Refusal(node, f"{called(node)} depends on the number of tokens, which packing requests changes")
        if op(node) is not operator.getitem and torch.Tag.nondeterministic_seeded in node.target.tags:
            raise Refusal(node, f"{called(node)} draws random numbers even in eval mode", NO_NOISE)
        count = _per_token(node) if single else 1
        if not carriers:
            if single and count:
                inner[node] = count  # the same for every token
            continue
        if count is None and op(node) is operator.getitem and has_contract(carriers[0]):
            continue
        if count is None or len({inner[source] for source in carriers}) > 1:
            raise _mixes(node)
        inner[node] = inner[carriers[0]]
        if op(node) is aten.reshape:
            inner[node] = _after_reshape(node, carriers[0], inner[node])
        elif op(node) is not operator.getitem and not (apart := _keeps_tokens_apart(node, carriers)):
            unknown = Unproved(node, f"{called(node)} may mix tokens outside attention: mixpass has no rule for it")
            raise unknown if apart is None else _mixes(node)
