"""Recognises an indexer's scores: the sum over its heads of a weight times relu(query . key), with one key for all."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from mixpass.patterns.evaluate import Evaluator, Path
from mixpass.patterns.graph import MATMULS, Refusal, arguments, aten, dynamic_dims, numel, op, operand, shape, value


@dataclass(frozen=True)
class IndexerMatch:
    """The three paths end in row-major [queries, heads, width], [queries, heads] and [keys, width]."""

    query: Path
    weights: Path
    keys: Node
    heads: int
    width: int
    factor: float  # of the whole score


def _in_order(path: Path, evaluator: Evaluator) -> bool:
    labels = evaluator.numbered(path.source)
    return torch.equal(evaluator.move(labels, path.steps).flatten(), labels.flatten())


def _weighted_heads(node: Node) -> tuple[Node, Node] | None:
    """The weights and the terms [queries, heads, keys] of a sum over heads."""
    if op(node) is aten.bmm and shape(node)[1] == 1:
        return operand(node), operand(node, 1)
    if op(node) is aten.sum and op(product := operand(node)) is aten.mul:
        rank, dims = value(product).ndim, arguments(node).get("dim") or []
        if [dim % rank for dim in dims] == [rank - 2] and all(isinstance(factor, Node) for factor in product.args):
            weights, terms = sorted(product.all_input_nodes, key=lambda factor: len(dynamic_dims(factor)))
            if shape(terms) == shape(product) and shape(weights) == (*shape(product)[:-1], 1):
                return weights, terms
    return None


def match_indexer(scores: Node) -> IndexerMatch:
    refusal = Refusal(scores, "its indexer's scores are not a weighted sum over heads of relu(query . key)")
    evaluator, total = Evaluator(), Path.behind(scores)
    queries, keys = shape(scores)[-2:]
    if (parts := _weighted_heads(total.source)) is None:
        raise refusal
    weights, terms = Path.behind(parts[0]), Path.behind(parts[1])
    heads = shape(parts[1])[-2]
    if op(terms.source) is not aten.relu or shape(parts[1])[-3:] != (queries, heads, keys):
        raise refusal
    dots = Path.behind(operand(terms.source))
    if op(dots.source) not in MATMULS or shape(dots.source)[-1] != keys:
        raise refusal
    query, key = Path.behind(operand(dots.source)), Path.behind(operand(dots.source, 1))
    width, inner_factor = shape(operand(dots.source))[-1], dots.factor * query.factor * key.factor
    if inner_factor <= 0 or numel(key.source) != keys * width or not isinstance(heads, int):
        raise refusal
    labels = evaluator.numbered(key.source)
    shared = (evaluator.move(labels, key.steps) == labels.view(-1, width).T).all()
    if not (shared and all(_in_order(path, evaluator) for path in (total, terms, dots))):
        raise refusal
    factor = math.prod([total.factor, weights.factor, terms.factor, inner_factor])
    return IndexerMatch(query, weights, key.source, heads, width, factor)
