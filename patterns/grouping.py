"""Recognises the gathering of tokens into groups, which comes before compressing them.

transformers writes it as a scatter that squeezes out padding, and then a sliding view. With groups of one it does
nothing at all to an unpadded sequence, nor does a gather that moves padding to the end. Or the tokens are padded to
whole groups and reshaped.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator
from mixpass.patterns.graph import MOVES, ancestors, aten, dynamic_dims, op, operand, shape, unmasked, value, varies
from mixpass.patterns.trials import Trials, ratio_of

# The ops that may begin a grouping, and which of their operands holds the tokens.
GATHERINGS: dict[Any, int] = {aten.scatter_add.default: 3, aten.gather.default: 0, aten.constant_pad_nd.default: 0}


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
    # Rows and columns are labelled separately, so that each label is small enough for any float type.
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


def _grouped_views(node: Node, trials: Trials) -> Iterator[tuple[Node, int]]:
    """The first views of `node` with a row for each group. Functionalisation repeats a view for each of its uses."""
    if ratio := ratio_of(shape(node)[1], trials.length):
        yield node, ratio
        return
    for user in node.users:
        if op(user) in {*MOVES, aten.unfold} and value(user).ndim >= 3:
            yield from _grouped_views(user, trials)


def _holds(match: GroupingMatch, trials: Trials) -> bool:
    between = ancestors([match.groups], stop=lambda node: node is match.tokens) - {match.tokens}
    if any(node.op == "placeholder" for node in between) or match.span % match.ratio:
        return False

    def judge(shortest: int) -> bool:
        return all(_is_grouping(match, trials, shortest + extra) for extra in {0, 1, match.ratio - 1})

    width = shape(match.groups)[-1]
    same_columns = shape(match.tokens) == (1, trials.length, width) and value(match.tokens).is_floating_point()
    return same_columns and trials.verdict(match.groups, [match.tokens], 3 * match.span + 1, judge)


def match_groupings(node: Node, trials: Trials) -> list[GroupingMatch]:
    """The groupings that start at a node with one of the GATHERINGS."""
    if dynamic_dims(node) != [1] or not varies(tokens := operand(node, GATHERINGS[node.target])):
        return []
    tokens, evaluator = unmasked(tokens), Evaluator({trials.length: 2**20})
    matches = (
        GroupingMatch(tokens, view, ratio, evaluator.shape(view)[2] if value(view).ndim == 4 else 1)
        for view, ratio in sorted(_grouped_views(node, trials))
    )
    return [match for match in matches if _holds(match, trials)]
