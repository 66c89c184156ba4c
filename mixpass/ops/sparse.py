"""The operators that sparse attention adds: the indexer, and the grouping of tokens for compression."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixpass.kernels.interface import PagedKeys
from mixpass.ops import warm_up
from mixpass.ops.backends import load_backend
from mixpass.ops.cache import layout_of
from mixpass.ops.library import define, rows_dense

SCORES_AT_ONCE = 1 << 24  # rows times keys


def _select_fake(query: Tensor, weights: Tensor, keys: Tensor, top_k: int, spread: int, tail: bool, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], top_k * spread + tail * (spread - 1), dtype=torch.int32)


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
) -> Tensor:
    """For each row, the numbers of its request's `top_k` best visible keys, with -1 where there are too few.

    query [T, heads, width] scores a key as the sum over heads of `weights` [T, heads] times relu(query . key). The
    step's `keys` are cached first. With a `spread`, a key stands for that many tokens, and those are returned; `tail`
    adds the tokens that no key covers yet.
    """
    kernels, layout = load_backend(backend), layout_of(cache, keys.shape[1], 0)
    (slots, page_table, requests, visible, positions), (page_size, longest) = plan_tensors, plan_counts
    if query.is_cuda:
        warm_up.indexer(kernels, layout, page_size, query.shape[1], query.dtype, keys.dtype, query.device)
    if len(slots):
        kernels.write_cache(cache, layout, rows_dense(keys), keys[:, :0], slots)
    if longest <= top_k:
        chosen = torch.arange(top_k, dtype=torch.int32, device=query.device).expand(len(query), -1)
    else:
        paged, at_once = PagedKeys(cache, layout, page_table, page_size), max(1, SCORES_AT_ONCE // longest // 4) * 4
        blocks = zip(
            *(part.split(at_once) for part in (rows_dense(query), weights.contiguous(), requests, visible)), strict=True
        )
        scores = (
            kernels.index_scores(part, weight, paged, owner, count, longest) for part, weight, owner, count in blocks
        )
        chosen = torch.cat([block.topk(top_k, sorted=False).indices.int() for block in scores])
    chosen = chosen.where(chosen < visible[:, None], -1)
    if spread == 1:
        return chosen
    offsets = torch.arange(spread, dtype=torch.int32, device=query.device)
    tokens = (chosen[..., None] * spread + offsets).flatten(1).clamp(min=-1)
    if not tail:
        return tokens
    recent = visible[:, None] * spread + offsets[:-1]
    return torch.cat([tokens, recent.where(recent <= positions[:, None], -1)], dim=1)


@define(lambda x, cache, plan_tensors: x.new_empty(*plan_tensors[1].shape, x.shape[1]), mutates=["cache"])
def group_tokens(x: Tensor, cache: Tensor, plan_tensors: Sequence[Tensor]) -> Tensor:
    """The groups [groups, span, width] of x [T, width] that end in this step, with zeros before a request's start.

    `cache` keeps each request's latest rows, so a group may straddle any number of steps.
    """
    written, read, rows = plan_tensors
    cache[written] = x[rows]
    return cache[read].where(read[..., None] >= 0, 0)
