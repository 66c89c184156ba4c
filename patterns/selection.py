"""Recognises masks that let each query see only its best keys, or only the compressed entries that are complete."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator
from mixpass.patterns.graph import Refusal, ancestors, aten, dynamic_dims, op, operand, shape, unmasked, value, varies
from mixpass.patterns.scores import HIDDEN
from mixpass.patterns.trials import Trials, ratio_of


@dataclass(frozen=True)
class SelectionMatch:
    """Each query sees its `top_k` best by `scores` [1, queries, groups] among the complete groups of `ratio` tokens.

    If the mask's keys are tokens, it sees those groups' tokens, and with `tail` those of its own unfinished group.
    """

    ranking: Node
    scores: Node
    top_k: int
    ratio: int
    tail: bool


def _complete(length: int, ratio: int) -> Tensor:
    return torch.arange(-(-length // ratio)) < (torch.arange(length)[:, None] + 1) // ratio


def _shows(bias: Tensor, visible: Tensor) -> bool:
    return bool(torch.where(visible, bias == 0, bias <= HIDDEN).all())


def _tails(bias: Node, match: SelectionMatch, trials: Trials, length: int) -> set[bool]:
    """The values of `tail` with which the match describes the mask at this length."""
    evaluator, complete = Evaluator({trials.length: length}), _complete(length, match.ratio)
    scores = torch.randn(complete.shape, generator=torch.Generator().manual_seed(length), dtype=torch.float64)
    given = {match.scores: scores.view(evaluator.shape(match.scores))}
    ranked, candidates = operand(match.ranking), scores.masked_fill(~complete, -torch.inf)
    # This is compared separately, since a key that is wrongly left out would seldom have been among the best.
    if not torch.equal(evaluator.run(ranked, given).view_as(candidates), candidates):
        return set()
    found, best = evaluator.run(bias, given), candidates.topk(match.top_k).indices
    visible = torch.zeros_like(complete).scatter(1, best, True) & complete
    if shape(bias)[-1] != trials.length:
        return {False} if _shows(found, visible) else set()
    visible, covered = (groups.repeat_interleave(match.ratio, dim=1)[:, :length] for groups in (visible, complete))
    return {tail for tail in (False, True) if _shows(found, visible | (~covered).tril() if tail else visible)}


def match_selection(bias: Node, trials: Trials) -> SelectionMatch:
    """Matches a top-k mask [1, 1, queries, keys], which depends on the tokens."""
    refusal = Refusal(bias, "its mask depends on the tokens, and is not the top-k of causal scores")
    behind = ancestors([bias], stop=lambda node: op(node) is aten.topk or not varies(node))
    rankings = [node for node in behind if op(node) is aten.topk]
    if len(rankings) != 1 or any(node.op == "placeholder" for node in behind):
        raise refusal
    scores, top_k = unmasked(operand(rankings[0])), operand(rankings[0], 1)
    ratio = ratio_of(shape(scores)[-1], trials.length)
    if not (ratio and isinstance(top_k, int) and len(dynamic_dims(scores)) == 2 and value(scores).is_floating_point()):
        raise refusal
    if shape(scores)[:-1] != (1, trials.length) or shape(bias)[-1] not in (trials.length, shape(scores)[-1]):
        raise refusal
    match = SelectionMatch(rankings[0], scores, top_k, ratio, tail=False)

    def judge(shortest: int) -> set[bool]:
        return _tails(bias, match, trials, shortest + 2 * ratio + 37)

    if not (tails := trials.verdict(bias, scores, top_k * ratio, judge)):
        raise refusal
    return replace(match, tail=min(tails))


def shows_complete_groups(bias: Node, ratio: int, trials: Trials) -> bool:
    """Whether a mask that depends on positions alone shows each query exactly the groups that are complete."""

    def judge(shortest: int) -> bool:
        length = shortest + 3 * ratio + 1
        return _shows(Evaluator({trials.length: length}).run(bias, {}), _complete(length, ratio))

    return trials.verdict(bias, None, ratio, judge)
