"""Replaces the gathering of tokens into groups with an op that remembers each request's unfinished group.

What the model then computes from the groups stays in the graph, with a row for each group that ends in the step.
"""

import torch
from torch.fx import Graph, Node

from mixpass.compiler.builder import add_input, prune
from mixpass.compiler.context import Context
from mixpass.compiler.paging import Paging, group_numbers_name
from mixpass.ops import sparse
from mixpass.ops.addressing import Space
from mixpass.ops.cache import CacheSpec
from mixpass.ops.plan import GroupKind
from mixpass.patterns.graph import shape, value
from mixpass.patterns.grouping import GATHERINGS, GroupingMatch, match_groupings


def _page(match: GroupingMatch, paging: Paging) -> Node:
    build, groups = paging.build, value(match.groups)
    tokens = build.reshape(match.tokens, *shape(match.tokens)[1:])
    spec = CacheSpec(groups.shape[-1], 0, groups.dtype, Space(window=match.span), quantizable=False)
    tensors, _ = paging.plan(GroupKind(match.ratio, match.span))
    name = group_numbers_name(match.ratio)
    counter = add_input(paging.graph, name, ("step", name), groups.new_empty(groups.shape[1], dtype=torch.int64))
    paging.counters += [counter] if counter not in paging.counters else []
    example = groups.new_empty(groups.shape[1], match.span, groups.shape[-1])
    paging.excuse(match.groups, 2 * match.ratio)
    return build(sparse.group_tokens, tokens, paging.cache([tokens], spec), tensors, example=example)


def page_groups(graph: Graph, context: Context) -> int:
    """Any other scatter or gather over the tokens is left for the token-wise proof to refuse."""
    paging, matches = context.paging, 0
    for node in [node for node in graph.nodes if node.target in GATHERINGS]:
        for match in match_groupings(node, paging.trials):
            with paging.build.before(match.groups):
                groups = match.tokens if match.span == 1 else _page(match, paging)
                extents = shape(match.groups) if match.span == 1 else (1, *shape(groups))
                match.groups.replace_all_uses_with(paging.build.reshape(groups, *extents))
            matches += 1
    prune(graph)
    return matches
