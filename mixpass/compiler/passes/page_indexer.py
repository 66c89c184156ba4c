"""Replaces an indexer and its top-k with an op that pages its keys."""

import torch
from torch.fx import Node

from mixpass.compiler.paging import Paging
from mixpass.ops import sparse
from mixpass.ops.addressing import Space
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import IndexKind
from mixpass.patterns.graph import aten, shape, value
from mixpass.patterns.indexer import match_indexer
from mixpass.patterns.selection import SelectionMatch


def page_indexer(selection: SelectionMatch, spread: int, paging: Paging) -> Node:
    """The node that lists each row's keys. `spread` is how many of attention's keys one of the indexer's stands for."""
    if selection.scores in paging.selections:
        return paging.selections[selection.scores]
    match = match_indexer(selection.scores)
    build = paging.build
    queries, count = shape(selection.scores)[-2:]
    keys = build.reshape(match.keys, count, match.width)
    query = build.reshape(build.moved(match.query.source, match.query.steps), queries, match.heads, match.width)
    weights = build.reshape(build.moved(match.weights.source, match.weights.steps), queries, match.heads)
    weights = build(aten.mul.Tensor, build.cast(weights, torch.float32), match.factor)
    cache = paging.cache(keys, CacheSpec(match.width, 0, value(keys).dtype, Space(ratio=selection.ratio)))
    settings = selection.top_k, spread, selection.tail, cache, *paging.plan(IndexKind(selection.ratio)), paging.backend
    paging.excuse(selection.ranking, selection.top_k * selection.ratio)
    paging.selections[selection.scores] = build(sparse.select_keys, query, weights, keys, *settings)
    return paging.selections[selection.scores]
