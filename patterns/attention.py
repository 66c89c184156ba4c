"""Recognises attention by its dataflow.

Starting from a softmax, the matcher labels the elements that enter the surrounding matmuls and follows them through
whatever reshapes, transposes, splits and copies the model uses. That yields, for every head, where each column of its
keys and values comes from. The match is linear algebra alone; what the mask means is decided elsewhere.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mixpass.patterns.cached import Cached, Operands, smallest_cache
from mixpass.patterns.columns import Column, ColumnReader
from mixpass.patterns.evaluate import Evaluator, Path
from mixpass.patterns.graph import Refusal, Size, numel, operand, shape, varies
from mixpass.patterns.key_axis import FEW_KEYS, FewKeys, Place
from mixpass.patterns.scores import Gain, MaskTerm, ProductTerm, Scores, split_scores, weighted_sum


class Order(NamedTuple):
    """`axes` is a permutation of (batch, run of heads, query, head in its run), with `run` heads in each run."""

    axes: tuple[int, ...]
    run: int


@dataclass(frozen=True)
class Product:
    """A matmul with a row for each (batch, head, query) in `order`; `swapped` if it is written transposed."""

    node: Node
    order: Order
    swapped: bool
    factor: float
    columns: tuple[Column, ...]
    gains: tuple[Gain, ...] = ()

    @property
    def row_operand(self) -> Node:
        return operand(self.node, int(self.swapped))


@dataclass(frozen=True)
class AttentionMatch:
    """`output.node` is softmax(sum of `products` and `masks`) applied to values. A `softcap` bounds the products."""

    softmax: Node
    sizes: tuple[Size, Size, Size, Size]  # batch, heads, queries, keys
    heads_first: bool  # whether the scores have heads before queries
    products: tuple[Product, ...]
    masks: tuple[MaskTerm, ...]
    sinks: Node | None  # [heads]
    softcap: float
    output: Product
    cached: Cached


def _not_over_keys(softmax: Node) -> Refusal:
    return Refusal(softmax, "its softmax is not over the keys, the axis that the matmul with the values sums over")


def _evaluator(softmax: Node, scores: Scores) -> Evaluator:
    """If the number of keys is static, as in torch.compile's first graph, the evaluator labels only a few keys."""
    keys = shape(scores.node)[-1]
    if not isinstance(keys, int) or keys <= FEW_KEYS:
        return Evaluator()
    few = FewKeys(keys)
    weighted, side = weighted_sum(softmax)
    summed = (Place(-1), Place(-2))
    if shape(operand(weighted, side))[summed[side].dim] != keys:
        raise _not_over_keys(softmax)
    if few.along(Path.behind(operand(weighted, side)), summed[side]) != Place(-1):
        raise _not_over_keys(softmax)
    few.to_leaves(Path.behind(operand(weighted, 1 - side)), summed[1 - side])
    for term in scores.products:
        place = few.along(term.path, Place(-1))
        few.to_leaves(Path.behind(operand(term.path.source, int(place.dim == -1))), place)
    return few


class _Reader:
    """Reads the matmuls around a softmax, given which of the scores' axes are heads and queries."""

    def __init__(self, scores: Scores, heads_first: bool, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.heads_first = heads_first
        batch, first, second, keys = (1, 1, *shape(scores.node))[-4:]
        self.sizes = (batch, first, second, keys) if heads_first else (batch, second, first, keys)
        self.counts = [evaluator.number(extent) for extent in self.sizes]
        if isinstance(evaluator, FewKeys):
            self.counts[3] = FEW_KEYS
        self.column_reader = ColumnReader(evaluator, self.counts[0], self.counts[3], not isinstance(keys, int))

    def arrange(self, labels: Tensor) -> Tensor:
        """Score-shaped labels as [batch, heads, queries, keys]."""
        labels = labels[(None,) * (4 - labels.ndim)]
        return labels if self.heads_first else labels.transpose(1, 2)

    def order(self, node: Node, rows: Tensor) -> Order:
        """`rows` says which row of a matmul each (batch, head, query) is."""
        for run in (run for run in range(1, rows.shape[1] + 1) if rows.shape[1] % run == 0):
            split = rows.unflatten(1, (-1, run)).transpose(2, 3)
            for axes in itertools.permutations(range(4)):
                if torch.equal(split.permute(axes).flatten(), torch.arange(rows.numel())):
                    return Order(axes, run)
        raise Refusal(node, "its heads and queries are shuffled between its matmuls")

    def columns(self, node: Node, path: Path, keys_last: bool, groups: Tensor) -> tuple[Column, ...]:
        """The columns of a key or value operand; `groups` says which of its batches each (batch, head, query) reads."""
        if (groups != groups[:, :, :1]).any():
            raise Refusal(node, "its queries do not all read the same keys")
        return self.column_reader.read(node, path, keys_last, groups[:, :, 0])

    def score_product(self, term: ProductTerm) -> Product:
        path, node = term.path, term.path.source
        height, width = self.evaluator.shape(node)[-2:]
        labels = self.arrange(self.evaluator.move(self.evaluator.numbered(node), path.steps))
        group, down, across = labels // (height * width), labels // width % height, labels % width
        for swapped, row, key, count in ((False, down, across, height), (True, across, down, width)):
            rows = group * count + row
            whole = labels.numel() == math.prod(self.evaluator.shape(node))
            if whole and (key == torch.arange(self.counts[3])).all() and (rows == rows[..., :1]).all():
                queries, keys = (Path.behind(operand(node, side)) for side in ((1, 0) if swapped else (0, 1)))
                columns = self.columns(node, keys, not swapped, group[..., 0])
                factor = path.factor * queries.factor * keys.factor
                return Product(node, self.order(node, rows[..., 0]), swapped, factor, columns, term.gains)
        raise Refusal(node, "its scores are shuffled before the softmax")

    def value_product(self, softmax: Node) -> Product:
        node, side = weighted_sum(softmax)
        keys = self.counts[3]
        numbered = self.evaluator.numbered(softmax)
        labels = self.evaluator.move(numbered, Path.behind(operand(node, side)).steps)
        labels = labels.mT if side else labels
        if (labels // numbered.shape[-1]).diff().any():
            raise _not_over_keys(softmax)
        expected = self.arrange(numbered)[..., :keys]
        if labels.numel() == expected.numel() and labels.shape[-1] == keys:
            found = labels.reshape(-1, keys)
            rows = found[:, 0].argsort()[expected[..., 0] // numbered.shape[-1]]
            if torch.equal(found[rows], expected):
                values = Path.behind(operand(node, 1 - side))
                columns = self.columns(node, values, bool(side), rows // labels.shape[-2])
                return Product(node, self.order(node, rows), bool(side), values.factor, columns)
        raise Refusal(node, "its probabilities are shuffled or cut before they meet the values")

    def sinks(self, node: Node) -> Node:
        path = Path.behind(node)
        labels = self.arrange(self.evaluator.move(self.evaluator.numbered(path.source), path.steps))
        heads = torch.arange(self.counts[1]).view(-1, 1, 1)
        if varies(path.source) or path.factor != 1 or numel(path.source) != self.sizes[1] or (labels != heads).any():
            raise Refusal(node, "the extra column of its softmax is not one weight for each head")
        return path.source


def _match(softmax: Node, scores: Scores, reader: _Reader, any_kind: bool) -> AttentionMatch:
    output = reader.value_product(softmax)
    products = tuple(map(reader.score_product, scores.products))
    operands = Operands(
        softmax,
        [product.row_operand for product in products],
        [column for product in products for column in product.columns],
        output.columns,
        reader.sizes[0] * reader.sizes[3],
        reader.column_reader,
        has_sinks=scores.sinks is not None,
        capped=bool(scores.softcap),
    )
    cached = smallest_cache(operands) if any_kind else operands.one_latent()
    sinks, masks = scores.sinks and reader.sinks(scores.sinks), tuple(scores.masks)
    return AttentionMatch(
        softmax, reader.sizes, reader.heads_first, products, masks, sinks, scores.softcap, output, cached
    )


def match_attention(softmax: Node, any_kind: bool = False) -> AttentionMatch | Refusal:
    """Without `any_kind`, it refuses all but one latent. With it, the graph must be of one sequence."""
    try:
        scores = split_scores(softmax)
        evaluator = _evaluator(softmax, scores)
    except Refusal as refusal:
        return refusal
    refusals = [Refusal(softmax, "its scores have other axes than batch, heads, queries and keys")]
    for heads_first in (True, False) if len(shape(scores.node)) <= 4 else ():
        reader = _Reader(scores, heads_first, evaluator)
        if isinstance(reader.sizes[1], int):
            try:
                return _match(softmax, scores, reader, any_kind)
            except Refusal as refusal:
                refusals.insert(-1, refusal)
    return refusals[0]
