"""Replaces an indexer and its top-k with an op that pages its keys."""

import math

import torch
from torch.fx import Node

from mixpass.compiler.builder import Builder
from mixpass.compiler.paging import Paging
from mixpass.ops import sparse
from mixpass.ops.addressing import Space
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import IndexKind
from mixpass.patterns.graph import Size, aten, shape, value
from mixpass.patterns.indexer import IndexerMatch, match_indexer
from mixpass.patterns.selection import SelectionMatch


def _query_and_weights(build: Builder, match: IndexerMatch, queries: Size) -> tuple[Node, Node]:
    """With no weights only the factor's sign counts. Leaving its size out keeps equal scores equal."""
    query, sign = build.moved(match.query.source, match.query.steps), math.copysign(1, match.factor)
    if match.plain:  # x is relu(x) - relu(-x)
        rows = (queries, match.heads)[: 1 + (match.heads > 1)]
        query = build.permute(build.reshape(query, match.heads, queries, match.width), 1, 0, 2)
        query = build.reshape(query, *rows, 1, match.width)
        weights = [build.full([*rows, 1], fill, query, torch.float32) for fill in (sign, -sign)]
        return build.cat([query, build(aten.neg.default, query)], -2), build.cat(weights, -1)
    query = build.reshape(query, queries, match.heads, match.width)
    if match.weights is None:
        return query, build.full([queries, match.heads], sign, query, torch.float32)
    given = build.reshape(build.moved(match.weights.source, match.weights.steps), queries, match.heads)
    return query, build(aten.mul.Tensor, build.cast(given, torch.float32), match.factor)


def page_indexer(selection: SelectionMatch, spread: int, paging: Paging) -> Node:
    """The node that lists each row's keys. `spread` is how many of attention's keys a chosen candidate stands for."""
    if selection.ranking in paging.selections:
        return paging.selections[selection.ranking]
    pool = selection.pool and page_indexer(selection.pool, 1, paging)
    match, build, ratio = match_indexer(selection.scores), paging.build, selection.ratio
    queries, count = shape(selection.scores)[-2:]
    keys = build.reshape(match.keys, count, match.width)
    cache = paging.cache([keys], CacheSpec(match.width, 0, value(keys).dtype, Space(ratio=ratio)))
    settings = selection.top_k, spread, selection.tail, cache, *paging.plan(IndexKind(ratio)), paging.backend
    rule = sparse.Ranking(
        selection.block,
        selection.first,
        selection.last,
        ratio * selection.unfinished,
        int(selection.stable),
        selection.pool.ratio if selection.pool else 1,
    )
    paging.excuse(selection.ranking, selection.top_k * ratio * selection.block + 1)
    paging.excuse_padding(selection.ranking, max(rule.block, rule.pool_ratio))
    chosen = build(sparse.select_keys, *_query_and_weights(build, match, queries), keys, *settings, list(rule), pool)
    return paging.selections.setdefault(selection.ranking, chosen)
