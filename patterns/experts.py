"""Recognises an MoE block, from the tokens and their routing to the weighted sum of their experts' outputs.

It follows the first projection's result forwards, one reader at a time, so nothing else can read an intermediate.
"""

import math
import operator
from dataclasses import dataclass

from torch.fx import Node

from mixpass.patterns.graph import Refusal, arguments, aten, called, is_float_cast, numel, op, operand, shape, value
from mixpass.patterns.linear import ExpertsMatch, match_experts

# By op and its `approximate` argument. The values are keys of `kernels.interface.ACTIVATIONS`.
ACTIVATION_NAMES = {
    (aten.silu, None): "silu",
    (aten.gelu, "tanh"): "gelu_tanh",
    (aten.gelu, "none"): "gelu",
    (aten.relu, None): "relu",
}


@dataclass(frozen=True)
class MoEMatch:
    """`ids`, `routing` and `unused` have any shape that holds [tokens, top_k] in order."""

    x: Node  # [tokens, hidden], likewise
    ids: Node
    routing: Node
    unused: Node | None  # true where `routing` is zero, as for another rank's expert
    top_k: int
    gate_up: Node  # [experts, 2 * intermediate, hidden]
    down: Node  # [experts, hidden, intermediate]
    activation: str
    limit: float
    result: Node


def _unreshaped(node: Node) -> Node:
    return _unreshaped(operand(node)) if op(node) is aten.reshape else node


def _next_form(node: Node) -> Node | None:
    """The reshape or change of precision that alone reads `node`."""
    user, *others = node.users
    is_reshape = op(user) is aten.reshape or (op(user) is aten.select and numel(user) == numel(node))
    return user if not others and (is_reshape or is_float_cast(user)) else None


def _last_form(node: Node) -> Node:
    return _last_form(later) if (later := _next_form(node)) else node


def _reader(node: Node, what: str) -> Node:
    if len(node.users) != 1:
        raise Refusal(node, f"{what} is read by {' and '.join(map(called, node.users))}")
    return next(iter(node.users))


def _unexpected(reader: Node, what: str, expected: str) -> Refusal:
    if op(reader) is aten.add:
        return Refusal(reader, f"something is added to {what}, such as a bias or an unmerged LoRA")
    return Refusal(reader, f"{called(reader)} reads {what}, where {expected} should")


def _halves(projection: Node, width: int) -> tuple[Node, Node]:
    node, what = _last_form(projection), "the first projection"
    halves = {}
    for user in node.users:
        if op(user) is not aten.slice:
            raise _unexpected(user, what, "a split into gate and up")
        named = arguments(user)
        if shape(node)[-1] == width and shape(user) == (*shape(node)[:-1], width / 2) and named["step"] == 1:
            halves[range(width)[named["start"] : named["end"]].start] = user
    if len(node.users) != 2 or halves.keys() != {0, width / 2}:
        raise Refusal(node, f"{what} is not split into two halves")
    return halves[0], halves[width // 2]


def _clamped(node: Node, what: str) -> tuple[Node, tuple[float, float]]:
    """The value after a clamp to fixed bounds, if one reads it, and those bounds."""
    reader = _reader(node, what)
    if op(reader) not in (aten.clamp, aten.clamp_max) or len(reader.all_input_nodes) > 1:
        return node, (-math.inf, math.inf)
    low, high = (arguments(reader).get(name) for name in ("min", "max"))
    return reader, (-math.inf if low is None else low, math.inf if high is None else high)


def _gated(gate: Node, up: Node) -> tuple[Node, str, float]:
    """`activation(min(gate, limit)) * clamp(up, -limit, limit)`, the activation's name, and the limit."""
    (gate, gate_bounds), (up, (low, limit)) = _clamped(gate, "the gate"), _clamped(up, "the up projection")
    active = _reader(gate, "the gate")
    approximation = arguments(active)["approximate"] if op(active) is aten.gelu else None
    if (name := ACTIVATION_NAMES.get((op(active), approximation))) is None:
        raise _unexpected(active, "the gate", "SiLU, GELU or ReLU")
    gated = _reader(active, "the activation")
    if op(gated) is not aten.mul or _reader(up, "the up projection") is not gated:
        raise _unexpected(gated, "the activation", "a multiplication by the up projection")
    if gate_bounds != (-math.inf, limit) or low != -limit or not limit > 0:
        raise Refusal(gated, "the gate and the up projection are not clamped to one limit")
    return gated, name, float(limit)


def _down(gated: Node, first: ExpertsMatch) -> tuple[Node, ExpertsMatch]:
    hidden, what = _last_form(gated), "the gated activation"
    node = _reader(hidden, what)
    if (second := match_experts(node)) is None:
        raise _unexpected(node, what, "the down projection")
    experts, width, inputs = shape(first.weight)
    if second.x is not hidden or _unreshaped(second.experts) is not _unreshaped(first.experts):
        raise Refusal(node, "the two projections pick their experts by different ids")
    if any(match.transposed or value(match.weight).stride(2) != 1 for match in (first, second)):
        raise Refusal(node, "its weights are stored transposed")
    if shape(second.weight) != (experts, inputs, width // 2):
        raise Refusal(node, "the down projection does not lead back to the tokens' width")
    return node, second


def _weighted_sum(projection: Node, width: int) -> tuple[Node, Node]:
    """The routing weights, and the sum over the last axis but one."""
    outputs, what = _last_form(projection), "the down projection"
    weighted = _reader(outputs, what)
    if op(weighted) is not aten.mul:
        raise _unexpected(weighted, what, "the routing weights")
    routing = operand(weighted, int(operand(weighted) is outputs))
    if not isinstance(routing, Node) or shape(outputs)[-1] != width or shape(routing) != (*shape(outputs)[:-1], 1):
        raise Refusal(weighted, f"{what} is not multiplied by one weight for each token and expert")
    terms = _last_form(weighted)
    total, rank = _reader(terms, "the weighted output"), value(terms).ndim
    dims = [dim % rank for dim in arguments(total).get("dim") or []] if op(total) is aten.sum else None
    if dims != [rank - 2] or shape(terms)[-1] != width or not isinstance(shape(terms)[-2], int):
        raise _unexpected(total, "the weighted output", "a sum over each token's experts")
    return routing, total


def _tokens(rows: Node, top_k: int, width: int) -> Node:
    """The tokens, if `rows` holds each of them `top_k` times in a row."""
    copies = _unreshaped(rows)
    if top_k == 1:
        return copies
    lead = shape(copies)[:-2]
    if op(copies) is aten.expand and (shape(operand(copies)), shape(copies)) == (
        (*lead, 1, width),
        (*lead, top_k, width),
    ):
        return _unreshaped(operand(copies))
    raise Refusal(rows, "the experts of one sum do not read the same token")


def _zeroed(routing: Node) -> Node | None:
    node = _unreshaped(routing)
    zeroes = op(node) is aten.masked_fill and operand(node, 2) == 0 and shape(operand(node, 1)) == shape(node)
    return operand(node, 1) if zeroes else None


def never_negative(ids: Node) -> bool:
    """Whether they are the positions that a top-k or a sort found, or are clamped at zero."""
    while op(ids) in (aten.reshape, aten.slice):
        ids = operand(ids)
    if op(ids) is operator.getitem:
        return op(operand(ids)) in (aten.topk, aten.sort) and operand(ids, 1) == 1
    return op(ids) is aten.clamp and ids.args[1:2] == (0,) and isinstance(high := ids.args[-1], int) and high >= 0


def match_moe(node: Node) -> MoEMatch | None:
    """None unless `node` multiplies by experts. Raises Refusal if it is not the first projection of such a block."""
    if (first := match_experts(node)) is None:
        return None
    gated, activation, limit = _gated(*_halves(node, shape(first.weight)[2 if first.transposed else 1]))
    projection, second = _down(gated, first)
    width, dtype = shape(first.weight)[2], value(first.x).dtype
    routing, total = _weighted_sum(projection, width)
    top_k, result = shape(operand(total))[-2], total
    while value(result).dtype != dtype and (later := _next_form(result)):
        result = later
    if {value(second.x).dtype, value(result).dtype} != {dtype}:
        raise Refusal(total, "its projections and their sum do not have one dtype")
    x, weights = _tokens(first.x, top_k, width), (first.weight, second.weight)
    return MoEMatch(x, first.experts, routing, _zeroed(routing), top_k, *weights, activation, limit, result)
