"""Recognises the gathering of tokens into groups, which comes before compressing them.

transformers writes it as a scatter that squeezes out padding, and then a sliding view. With groups of one it does
nothing at all to an unpadded sequence.
"""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator
from mixpass.patterns.graph import MOVES, Refusal, ancestors, aten, dynamic_dims, op, operand, shape, value, varies
from mixpass.patterns.trials import Trials, ratio_of


@dataclass(frozen=True)
class GroupingMatch:
    """`groups[0, j]` holds the `span` rows of `tokens` [1, T, width] that end with row `(j + 1) * ratio - 1`."""

    tokens: Node
    groups: Node
    ratio: int
    span: int


def _is_grouping(match: GroupingMatch, trials: Trials, length: int) -> bool:
    evaluator = Evaluator({trials.length: length})
    width = evaluator.shape(match.tokens)[2]
    # Each pair of a row and a column differs in one of the two, which are small enough for any float type.
    digits = math.ceil(math.log(max(length, width), 256))
    for axis, digit in ((axis, digit) for axis in (0, 1) for digit in range(digits)):
        numbers = torch.arange((length, width)[axis]) // 256**digit % 256 + 1
        labels = numbers.unsqueeze(1 - axis).expand(length, width).to(value(match.tokens).dtype)
        complete = length // match.ratio
        padded = torch.nn.functional.pad(labels, (0, 0, match.span - match.ratio, 0))
        found = evaluator.run(match.groups, {match.tokens: labels[None]}).reshape(-1, match.span, width)
        if not torch.equal(found[:complete], padded.unfold(0, match.span, match.ratio).mT):
            return False
    return True


def match_grouping(scatter: Node, trials: Trials) -> GroupingMatch | Refusal | None:
    """None if `scatter` does not move tokens at all."""
    if dynamic_dims(scatter) != [operand(scatter, 1) % value(scatter).ndim] or not varies(scatter):
        return None
    refusal = Refusal(scatter, "it moves tokens around in a way other than gathering them into consecutive groups")
    tokens = operand(scatter, 3)
    while op(tokens) is aten.masked_fill and not varies(operand(tokens, 1)):
        tokens = operand(tokens)
    groups = scatter
    while (ratio := ratio_of(shape(groups)[1], trials.length)) is None:
        (user, *others) = groups.users
        if others or op(user) not in {*MOVES, aten.unfold} or value(user).ndim < 3:
            return refusal
        groups = user
    between = ancestors([groups], stop=lambda node: node is tokens) - {tokens}
    if shape(tokens)[:-1] != (1, trials.length) or any(node.op == "placeholder" for node in between):
        return refusal
    span = shape(groups)[2] if value(groups).ndim == 4 else 1
    if shape(groups)[-1] != shape(tokens)[-1] or span % ratio:
        return refusal
    match = GroupingMatch(tokens, groups, ratio, span)

    def judge(shortest: int) -> bool:
        return all(_is_grouping(match, trials, shortest + extra) for extra in (0, 1, ratio - 1, ratio))

    return match if trials.verdict(groups, tokens, 3 * span + 1, judge) else refusal
