"""Recognises an indexer's scores: a sum over its heads of relu(query . key), weighted or not, or plainly query . key.

All of its heads read one key.
"""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator, Path
from mixpass.patterns.graph import (
    MATMULS,
    Refusal,
    Size,
    arguments,
    aten,
    dynamic_dims,
    numel,
    op,
    operand,
    shape,
    value,
)


@dataclass(frozen=True)
class IndexerMatch:
    """The three paths end in row-major [queries, heads, width], [queries, heads] and [keys, width].

    If it is `plain`, there is no relu and no sum: each head has scores of its own, and the query has its heads
    first.
    """

    query: Path
    weights: Path | None  # None if all are 1
    keys: Node
    heads: int
    width: int
    factor: float  # of the whole score
    plain: bool = False


def _in_order(path: Path, evaluator: Evaluator) -> bool:
    labels = evaluator.numbered(path.source)
    return torch.equal(evaluator.move(labels, path.steps).flatten(), labels.flatten())


def _weighted_heads(node: Node) -> tuple[Node | None, Node] | None:
    """The weights and the terms [queries, heads, keys] of a sum over heads."""
    if op(node) is aten.bmm and shape(node)[1] == 1:
        return operand(node), operand(node, 1)
    if op(node) is not aten.sum:
        return None
    product = operand(node)
    rank, dims = value(product).ndim, arguments(node).get("dim") or []
    if [dim % rank for dim in dims] != [rank - 2]:
        return None
    if op(product) is aten.mul and all(isinstance(factor, Node) for factor in product.args):
        weights, terms = sorted(product.all_input_nodes, key=lambda factor: len(dynamic_dims(factor)))
        if shape(terms) == shape(product) and shape(weights) == (*shape(product)[:-1], 1):
            return weights, terms
    return None, product


def _operands(dots: Path, keys: Size, evaluator: Evaluator) -> tuple[Path, Node, int, float] | None:
    """If these are the dot products of queries with one set of keys: both, their width, and the factor."""
    if op(dots.source) not in MATMULS or shape(dots.source)[-1] != keys or not _in_order(dots, evaluator):
        return None
    query, key = Path.behind(operand(dots.source)), Path.behind(operand(dots.source, 1))
    width = shape(operand(dots.source))[-1]
    if numel(key.source) != keys * width:
        return None
    labels = evaluator.numbered(key.source)
    shared = (evaluator.move(labels, key.steps) == labels.view(-1, width).T).all()
    return (query, key.source, width, dots.factor * query.factor * key.factor) if shared else None


def match_indexer(scores: Node) -> IndexerMatch:
    refusal = Refusal(scores, "its indexer's scores are not a weighted sum over heads of relu(query . key)")
    evaluator, total = Evaluator(), Path.behind(scores)
    lists, queries, keys = shape(scores)[-3:]
    if (parts := _weighted_heads(total.source)) is None or op(Path.behind(parts[1]).source) is not aten.relu:
        if (found := _operands(total, keys, evaluator)) is None:
            raise refusal
        return IndexerMatch(found[0], None, found[1], lists, *found[2:], plain=True)
    weights = Path.behind(parts[0]) if parts[0] else None
    terms, heads = Path.behind(parts[1]), shape(parts[1])[-2]
    if lists != 1 or shape(parts[1])[-3:] != (queries, heads, keys) or not isinstance(heads, int):
        raise refusal
    found = _operands(Path.behind(operand(terms.source)), keys, evaluator)
    if found is None or found[3] <= 0 or not all(_in_order(path, evaluator) for path in (total, terms)):
        raise refusal
    query, source, width, inner_factor = found
    factor = math.prod([total.factor, weights.factor if weights else 1, terms.factor, inner_factor])
    return IndexerMatch(query, weights, source, heads, width, factor)
