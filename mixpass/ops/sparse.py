"""The operators that sparse attention adds: the indexer, and the grouping of tokens for compression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixpass.kernels.interface import INVARIANT, PagedKeys
from mixpass.ops import warm_up
from mixpass.ops.backends import load_backend
from mixpass.ops.cache import layout_of
from mixpass.ops.library import define, rows_dense

SCORES_AT_ONCE = 1 << 24  # rows times keys


class Ranking(NamedTuple):
    """How a row's candidates are ranked, where it is not plainly by their keys' scores."""

    block: int = 1  # A candidate is so many consecutive keys, with the best score of those that are visible.
    first: int = 0  # So many of the first candidates are always chosen,
    last: int = 0  # and so many of the last.
    unfinished: int = 0  # If keys stand for groups of so many tokens, the unfinished one competes with a score of 0.
    stable: int = False  # Of equal candidates the earlier wins.
    pool_ratio: int = 1  # keys in each group that a pool lists


def ordinals(scores: Tensor) -> Tensor:
    """Integers in the order of the scores, with no two equal: the earlier of equal scores gets the greater."""
    bits = (scores + 0.0).view(torch.int32)  # -0 becomes 0
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32) - torch.arange(scores.shape[1], device=scores.device)


def _best(scores: Tensor, counts: Tensor, candidates: Tensor, pool: Tensor | None, top_k: int, rule: Ranking) -> Tensor:
    """Each row's best candidates, of scores that are -inf from its `counts` of keys on."""
    if rule == Ranking() and pool is None:
        return scores.topk(top_k, sorted=False).indices.int()
    if rule.block > 1:
        scores = scores.unflatten(1, (-1, rule.block)).amax(2)
    numbers, ends = torch.arange(scores.shape[1], device=scores.device), candidates[:, None]
    if rule.unfinished:
        scores = scores.masked_fill((numbers >= counts[:, None]) & (numbers < ends), 0)
    if pool is not None:
        groups = -(-scores.shape[1] // rule.pool_ratio)
        listed = scores.new_zeros(len(scores), groups + 1, dtype=torch.bool).scatter(
            1, pool.long() % (groups + 1), True
        )
        scores = scores.where(listed[:, numbers // rule.pool_ratio] | (ends <= top_k), -torch.inf)
    if rule.first or rule.last:
        scores = scores.masked_fill(
            ((numbers < rule.first) | (numbers >= ends - rule.last)) & (numbers < ends), torch.inf
        )
    chosen = (ordinals(scores) if rule.stable else scores).topk(top_k, sorted=False).indices
    return chosen.int().where(scores.gather(1, chosen) != -torch.inf, -1)


def _select_fake(query: Tensor, weights: Tensor, keys: Tensor, top_k: int, spread: int, tail: bool, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-2], top_k * spread + tail * (spread - 1), dtype=torch.int32)


@define(_select_fake, mutates=["cache"])
def select_keys(
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    top_k: int,
    spread: int,
    tail: bool,
    cache: Tensor,
    plan_tensors: Sequence[Tensor],
    plan_counts: Sequence[int],
    backend: str,
    ranking: Sequence[int] | None = None,
    pool: Tensor | None = None,
) -> Tensor:
    """For each row, the numbers of its request's `top_k` best visible keys, with -1 where there are too few.

    query [T, heads, width] scores a key as the sum over heads of `weights` [T, heads] times relu(query . key). The
    step's `keys` are cached first. With a `spread`, a candidate stands for that many tokens, and those are returned;
    `tail` adds the tokens that no key covers yet. With one more axis after T, a row has several lists.

    `ranking` holds the fields of a `Ranking`. A row with more than `top_k` keys picks from the groups in its `pool`.
    """
    kernels, layout, rule = load_backend(backend), layout_of(cache, keys.shape[1], 0), Ranking(*ranking or ())
    if invariant := backend.endswith(INVARIANT):  # How topk orders and breaks ties depends on the longest request.
        rule = rule._replace(stable=True)
    (slots, page_table, requests, visible, positions), (page_size, longest) = plan_tensors, plan_counts
    if query.is_cuda:
        warm_up.indexer(kernels, layout, page_size, query.shape[-2], query.dtype, keys.dtype, query.device)
    if len(slots):
        kernels.write_cache(cache, layout, rows_dense(keys), keys[:, :0], slots)
    lists = query.shape[:-2]
    if len(lists) > 1:
        query, weights = query.flatten(0, 1), weights.flatten(0, 1)
        requests, visible, positions = (
            x[:, None].expand(lists).flatten().contiguous() for x in (requests, visible, positions)
        )
    size = rule.block * (rule.unfinished or 1)
    candidates = positions // size + 1 if size > 1 else visible
    width = -(-(longest + bool(rule.unfinished)) // rule.block) * rule.block
    if width <= top_k * rule.block:
        chosen = torch.arange(top_k, dtype=torch.int32, device=query.device).expand(len(query), -1)
    else:
        paged, at_once = PagedKeys(cache, layout, page_table, page_size), max(1, SCORES_AT_ONCE // width // 4) * 4
        query, weights, parts = rows_dense(query), weights.contiguous(), []
        for rows in (slice(first, first + at_once) for first in range(0, len(query), at_once)):
            scores = kernels.index_scores(query[rows], weights[rows], paged, requests[rows], visible[rows], width)
            parts.append(
                _best(scores, visible[rows], candidates[rows], None if pool is None else pool[rows], top_k, rule)
            )
        chosen = torch.cat(parts)
        if invariant:
            chosen = chosen.where(chosen >= 0, width).sort().values
    chosen = chosen.where(chosen < candidates[:, None], -1)
    if spread > 1:
        offsets = torch.arange(spread, dtype=torch.int32, device=query.device)
        chosen = (chosen[..., None] * spread + offsets).flatten(1).clamp(min=-1)
        if tail:
            chosen = torch.cat([chosen, visible[:, None] * spread + offsets[:-1]], dim=1)
        chosen = chosen.where(chosen <= positions[:, None], -1)
    return chosen.unflatten(0, lists)


@define(lambda x, cache, plan_tensors: x.new_empty(*plan_tensors[1].shape, x.shape[1]), mutates=["cache"])
def group_tokens(x: Tensor, cache: Tensor, plan_tensors: Sequence[Tensor]) -> Tensor:
    """The groups [groups, span, width] of x [T, width] that end in this step, with zeros before a request's start.

    `cache` keeps each request's latest rows, so a group may straddle any number of steps.
    """
    written, read, rows = plan_tensors
    cache[written] = x[rows]
    return cache[read].where(read[..., None] >= 0, 0)
