"""Recognises an MoE router: a top-k along each token's row, and as much around it as one kernel can do."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from mixpass.patterns.graph import arguments, aten, op, operand, scalar_factor, shape, value, varies

VALUES, INDICES = 0, 1
FLOATS = {torch.float32, torch.bfloat16, torch.float16}
SCORINGS = {aten.sigmoid: "sigmoid", aten._softmax: "softmax"}


@dataclass(frozen=True)
class RouterMatch:
    logits: Node  # [T, experts]
    bias: Node | None  # of as many elements as there are experts
    settings: dict[str, Any]  # the fields of `kernels.router.Router`
    weights: Node  # [T, top-k]
    ids: Node  # [T, top-k]


def _along_rows(node: Node) -> bool:
    """Whether the op works along the last dimension of its first operand."""
    dims, rank = arguments(node).get("dim"), len(shape(operand(node)))
    return dims is not None and [dim % rank for dim in ([dims] if isinstance(dims, int) else dims)] == [rank - 1]


def _top_count(node: Node) -> int | None:
    """How many of the largest in each row the op picks."""
    if op(node) not in (aten.topk, aten.max, aten.amax) or not _along_rows(node):
        return None
    named = arguments(node)
    return named.get("k", 1) if named.get("largest", True) and isinstance(named.get("k", 1), int) else None


def _producer(node: Node, part: int) -> Node | None:
    return operand(node) if op(node) is operator.getitem and operand(node, 1) == part else None


def _part(node: Node, part: int) -> Node | None:
    parts = [user for user in node.users if _producer(user, part)]
    return parts[0] if len(parts) == 1 else None


def _is_row_sum(node: Node) -> bool:
    return op(node) is aten.sum and _along_rows(node) and value(node).dtype == value(operand(node)).dtype


def _group_limit(masked: Node) -> dict[str, Any] | None:
    """The settings, if the experts outside each token's best groups are filled with a number."""
    if masked.target is not aten.masked_fill.Scalar:
        return None
    ranked, mask, excluded = (operand(masked, at) for at in range(3))
    steps: list[Node] = []
    for kinds in (
        (aten.bitwise_not, aten.logical_not),
        (aten._to_copy,),
        (aten.reshape,),
        (aten.expand,),
        (aten.reshape,),
    ):
        if op(mask) in kinds:
            steps.append(mask)
            mask = operand(steps[-1])
        elif kinds != (aten._to_copy,):
            return None
    if not isinstance(mask, Node) or mask.target is not aten.scatter.value or len(shape(mask)) != 2:
        return None
    (tokens, groups), named = shape(mask), arguments(mask)
    spread = shape(steps[-1]) == (tokens, groups, 1) and shape(steps[-2])[:2] == (tokens, groups)
    marks = op(named["self"]) is aten.full and operand(named["self"], 1) == 0 and named["value"] == 1
    top = _producer(named["index"], INDICES)
    if not (spread and marks and _along_rows(mask) and shape(steps[0]) == shape(operand(masked))):
        return None
    if not (top and op(top) is aten.topk and _top_count(top) and shape(operand(top)) == (tokens, groups)):
        return None
    summed = _is_row_sum(best := operand(top))
    best = operand(best) if summed else best
    best = _producer(best, VALUES) or best
    if (per_group := _top_count(best)) not in (1, 2) or summed != (op(best) is aten.topk):
        return None
    grouped = operand(best)
    if op(grouped) is not aten.reshape or operand(grouped) is not ranked or shape(grouped) != shape(steps[-2]):
        return None
    return {"groups": groups, "top_groups": _top_count(top), "per_group": per_group, "excluded": excluded}


def _without_bias(ranked: Node) -> tuple[Node, Node | None]:
    if op(ranked) is aten.add and not ranked.kwargs:
        for scores, bias in ranked.args, ranked.args[::-1]:
            if isinstance(scores, Node) and isinstance(bias, Node) and varies(scores) and not varies(bias):
                experts = shape(ranked)[1]
                fits = shape(scores) == shape(ranked) and shape(bias) in ((experts,), (1, experts))
                if fits and {value(scores).dtype, value(bias).dtype} <= FLOATS:
                    return scores, bias
    return ranked, None


def _normalized(weights: Node) -> tuple[Node, float | None]:
    """The weights over their sum, if that is all that they are used for, and what is added to the sum."""
    quotients = [user for user in weights.users if user.target is aten.div.Tensor and operand(user) is weights]
    if len(weights.users) != 2 or len(quotients) != 1:
        return weights, None
    total, epsilon = operand(quotients[0], 1), 0.0
    if op(total) is aten.add and len(total.users) == 1 and not total.kwargs and isinstance(total.args[1], int | float):
        total, epsilon = total.args
    if _is_row_sum(total) and operand(total) is weights and len(total.users) == 1 and shape(total)[1:] == (1,):
        return quotients[0], float(epsilon)
    return weights, None


def match_router(top: Node) -> RouterMatch | None:
    """Whatever else makes the scores or uses the weights stays in the graph."""
    ranked, top_k, ids = operand(top), _top_count(top), _part(top, INDICES)
    if not (top_k and ids and varies(ranked) and len(shape(ranked)) == 2 and value(ranked).dtype in FLOATS):
        return None
    if not isinstance(shape(ranked)[1], int):
        return None
    fields = _group_limit(ranked) or {}
    scores, bias = _without_bias(operand(ranked) if fields else ranked)
    if weights := _part(top, VALUES):
        fields["weighs_by_rank"] = True
    else:
        gathers = (user for user in ids.users if op(user) is aten.gather and _along_rows(user))
        if not (weights := next((each for each in gathers if operand(each) is scores), None)):
            return None
    scoring = SCORINGS.get(op(scores))
    if scoring and value(operand(scores)).dtype in FLOATS and (scoring == "sigmoid" or _along_rows(scores)):
        fields["scoring"], scores = scoring, operand(scores)
    weights, fields["epsilon"] = _normalized(weights)
    if len(weights.users) == 1 and (scale := scalar_factor(scaled := next(iter(weights.users)))) is not None:
        weights, fields["scale"] = scaled, float(scale)
    return RouterMatch(scores, bias, {"top_k": top_k, **fields}, weights, ids)
