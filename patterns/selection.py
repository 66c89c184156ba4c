"""Recognises masks that let each query see only its best keys, or only the compressed entries that are complete."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator
from mixpass.patterns.graph import Refusal, ancestors, arguments, aten, dynamic_dims, op, operand, shape, value, varies
from mixpass.patterns.scores import HIDDEN
from mixpass.patterns.trials import Trials, ratio_of

RANKINGS = (aten.topk, aten.sort)


@dataclass(frozen=True)
class SelectionMatch:
    """Each query sees its `top_k` best by `scores` [1, queries, groups] among the complete groups of `ratio` tokens.

    If the mask's keys are tokens, it sees those groups' tokens, and with `tail` those of its own unfinished group.
    Scores [1, lists, queries, groups] make a choice for each of that many equal runs of heads.
    """

    ranking: Node
    scores: Node
    top_k: int
    ratio: int
    block: int  # If it is more than 1, blocks of so many tokens compete, each with its best visible score.
    pool: "SelectionMatch | None"  # A query with more than `top_k` tokens picks among the groups that this one chose.
    tail: bool = False
    first: int = 0  # So many of the first candidates are always chosen,
    last: int = 0  # and so many of the last.
    unfinished: bool = False  # whether the unfinished group competes too, with a score of 0

    @property
    def lists(self) -> int:
        return shape(self.scores)[-3]

    @property
    def stable(self) -> bool:
        """Whether the earlier of equal candidates wins."""
        return bool(arguments(self.ranking).get("stable"))


def _complete(length: int, ratio: int) -> Tensor:
    return torch.arange(-(-length // ratio)) < (torch.arange(length)[:, None] + 1) // ratio


def _shows(mask: Tensor, visible: Tensor) -> bool:
    """`mask` is a bias, or true where a key is seen."""
    return bool(
        (mask == visible if mask.dtype == torch.bool else torch.where(visible, mask == 0, mask <= HIDDEN)).all()
    )


def _candidates(match: SelectionMatch, scores: Tensor, pool: Tensor | None) -> Tensor:
    """What the match ranks, from scores [lists, queries, groups] and the pool's mask."""
    length, count = scores.shape[1:]
    complete = _complete(length, match.ratio)
    scores = scores.masked_fill(~complete, -torch.inf)
    if match.unfinished:
        scores.masked_fill_(~complete & (torch.arange(count) * match.ratio <= torch.arange(length)[:, None]), 0)
    if match.block > 1:
        scores = F.pad(scores, (0, -count % match.block), value=-torch.inf).unflatten(2, (-1, match.block)).amax(3)
    numbers, ends = torch.arange(scores.shape[2]), scores.isfinite().sum(2, keepdim=True)
    if match.pool is not None and pool is not None:
        scores.masked_fill_(
            ~pool.repeat_interleave(match.pool.ratio, -1)[..., :count] & (ends > match.top_k), -torch.inf
        )
    return scores.masked_fill_(((numbers < match.first) | (numbers >= ends - match.last)) & (numbers < ends), torch.inf)


def _try(mask: Node, match: SelectionMatch, pool: Node | None, evaluator: Evaluator) -> dict[str, int] | None:
    """The fields with which the match describes the mask on random scores, if there are any."""
    (length,), generator = evaluator.sizes.values(), torch.Generator().manual_seed(0)
    scores = torch.randn(evaluator.shape(match.scores), generator=generator, dtype=torch.float64)
    given = {match.scores: scores}
    if pool is not None:
        given[pool] = torch.rand(evaluator.shape(pool), generator=generator) < 0.5
    ranked = evaluator.run(operand(match.ranking), given).reshape(match.lists, length, -1)
    always = ranked[0, -1] == torch.inf
    first = int(always.cumprod(0).sum())
    fields = {"first": first, "last": int(always.sum()) - first, "unfinished": bool((ranked == 0).any())}
    candidates = _candidates(replace(match, **fields), scores.flatten(0, -3), pool and given[pool])  # type: ignore[arg-type]
    # This is compared separately, since a key that is wrongly left out would seldom have been among the best.
    if always.sum() > match.top_k or not torch.equal(ranked, candidates):
        return None
    found, best = evaluator.run(mask, given), candidates.topk(match.top_k).indices
    visible = torch.zeros_like(candidates, dtype=torch.bool).scatter(2, best, True) & (candidates != -torch.inf)
    if found.shape[-1] != length:
        return fields if found.shape[-1] == visible.shape[-1] and _shows(found, visible) else None
    visible = visible.repeat_interleave(match.ratio * match.block, dim=2)[..., :length].tril()
    tail = ~_complete(length, match.ratio).repeat_interleave(match.ratio, dim=1)[:, :length]
    if _shows(found, visible):
        return fields
    return fields | {"tail": True} if _shows(found, visible | tail.tril()) else None


def _ranked(ranking: Node) -> tuple[Node, int]:
    """The scores behind a ranking's masks, and the size of the blocks whose maximum it takes."""
    node, block = operand(ranking), 1
    while True:
        if op(node) is aten.amax and block == 1 and op(operand(node)) is aten.reshape:
            node, block = operand(operand(node)), shape(operand(node))[-1]
        elif op(node) in (aten.masked_fill, aten.constant_pad_nd):
            node = operand(node)
        else:
            return node, block


def _top_k(ranking: Node) -> object:
    if op(ranking) is aten.topk:
        return operand(ranking, 1)
    slices = (user for part in ranking.users for user in part.users if op(user) is aten.slice)
    return next((shape(user)[-1] for user in slices), None)


def _behind(node: Node, stop: Node | None = None) -> tuple[set[Node], list[Node]]:
    """What depends on the tokens on the way from `stop` and from the nearest rankings to `node`, and those rankings."""
    found = ancestors([node], lambda each: each is stop or op(each) in RANKINGS or not varies(each))
    found = set(filter(varies, found)) - {stop}
    return found, [each for each in found if op(each) in RANKINGS or each.op == "placeholder"]


def _last_mask(nodes: Iterable[Node], like: Node) -> Node | None:
    """The last of the nodes that has a truth value for each of these scores."""
    tensors = (node for node in nodes if isinstance(value(node), Tensor))
    return max(
        (node for node in tensors if value(node).dtype == torch.bool and shape(node) == shape(like)), default=None
    )


def _repeats_for_heads(bias: Node, lists: Node, trials: Trials) -> bool:
    """It is tried apart from the selection, whose long trial would take gigabytes with all heads."""

    def judge(shortest: int) -> bool:
        evaluator = Evaluator({trials.length: shortest + 37})
        chosen = torch.rand(evaluator.shape(lists), generator=torch.Generator().manual_seed(0)) < 0.5
        found = evaluator.run(bias, {lists: chosen})
        group, rest = divmod(found.shape[1], chosen.shape[1])
        return not rest and _shows(found, chosen.repeat_interleave(group, 1))

    return not _behind(bias, lists)[1] and trials.verdict(bias, [lists], 0, judge)


def match_selection(bias: Node, trials: Trials) -> SelectionMatch:
    """Matches a top-k mask [1, 1 or heads, queries, keys], which depends on the tokens."""
    refusal = Refusal(bias, "its mask depends on the tokens, and is not the top-k of causal scores")
    behind, rankings = _behind(bias)
    if len(rankings) != 1 or op(ranking := rankings[0]) is None:
        raise refusal
    (scores, block), top_k = _ranked(ranking), _top_k(ranking)
    ratio, extents = ratio_of(shape(scores)[-1], trials.length), shape(scores)
    if not (ratio and isinstance(top_k, int) and isinstance(block, int) and value(scores).is_floating_point()):
        raise refusal
    if len(extents) not in (3, 4) or (extents[0], extents[-2]) != (1, trials.length) or len(dynamic_dims(scores)) != 2:
        raise refusal
    before, earlier = _behind(operand(ranking), scores)
    pool = _last_mask(before, _ranked(earlier[0])[0]) if len(earlier) == 1 and op(earlier[0]) else None
    if earlier and (pool is None or _behind(pool)[1] != earlier):
        raise refusal
    match = SelectionMatch(ranking, scores, top_k, ratio, block, match_selection(pool, trials) if pool else None)
    if (block > 1 and ratio > 1) or (match.pool and ratio * block * match.lists * match.pool.block > 1):
        raise refusal
    mask = bias if match.lists == 1 else _last_mask(behind, scores)
    if mask is None or (mask is not bias and not _repeats_for_heads(bias, mask, trials)):
        raise refusal

    def judge(shortest: int) -> dict[str, int] | None:
        return _try(mask, match, pool, Evaluator({trials.length: shortest + 2 * ratio * block + 37}))

    if (fields := trials.verdict(mask, [scores, *filter(None, [pool])], top_k * ratio * block, judge)) is None:
        raise refusal
    return replace(match, **fields)  # type: ignore[arg-type]


def shows_complete_groups(bias: Node, ratio: int, trials: Trials) -> bool:
    """Whether a mask that depends on positions alone shows each query exactly the groups that are complete."""

    def judge(shortest: int) -> bool:
        length = shortest + 3 * ratio + 1
        return _shows(Evaluator({trials.length: length}).run(bias, {}), _complete(length, ratio))

    return trials.verdict(bias, [], ratio, judge)
