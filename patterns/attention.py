"""Recognises multi-head latent attention by its dataflow.

Starting from a softmax, the matcher labels the elements that enter the surrounding matmuls and follows them through
whatever reshapes, transposes, splits and copies the model uses. That yields, for every head, where each column of its
keys and values comes from. The match is linear algebra alone; what the mask means is decided elsewhere.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from mixpass.patterns.evaluate import LEAF_SPAN, Evaluator, Path
from mixpass.patterns.graph import Refusal, Size, numel, operand, shape, varies
from mixpass.patterns.key_axis import FEW_KEYS, FewKeys, Place
from mixpass.patterns.latent import check_is_latent, find_latent
from mixpass.patterns.scores import Gain, MaskTerm, ProductTerm, Scores, split_scores, weighted_sum

Order = tuple[int, ...]  # a permutation of (batch, head, query)


@dataclass(frozen=True)
class Column:
    """One column of the keys or values: head `h` reads column `index[h]` of `leaf`, seen as [batch * keys, width]."""

    leaf: Node
    index: tuple[int, ...]

    @property
    def shared(self) -> bool:
        return len(set(self.index)) == 1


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
    """`output.node` is softmax(sum of `products` and `masks`) applied to values.

    With a `latent`, the columns that are not shared are affine in it. Without, the model is already in absorbed form:
    its values are shared by the heads, and are some of the key's columns.
    """

    softmax: Node
    sizes: tuple[Size, Size, Size, Size]  # batch, heads, queries, keys
    heads_first: bool  # whether the scores have heads before queries
    products: tuple[Product, ...]
    masks: tuple[MaskTerm, ...]
    sinks: Node | None  # [heads]
    output: Product
    latent: Node | None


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

    def arrange(self, labels: Tensor) -> Tensor:
        """Score-shaped labels as [batch, heads, queries, keys]."""
        labels = labels[(None,) * (4 - labels.ndim)]
        return labels if self.heads_first else labels.transpose(1, 2)

    def order(self, node: Node, rows: Tensor) -> Order:
        """`rows` says which row of a matmul each (batch, head, query) is."""
        for order in itertools.permutations(range(3)):
            if torch.equal(rows.permute(order).flatten(), torch.arange(rows.numel())):
                return order
        raise Refusal(node, "its heads and queries are shuffled between its matmuls")

    def columns(self, node: Node, path: Path, keys_last: bool, groups: Tensor) -> tuple[Column, ...]:
        """The columns of a key or value operand; `groups` says which of its batches each (batch, head, query) reads."""
        batch, _, _, keys = self.counts
        if (groups != groups[:, :, :1]).any():
            raise Refusal(node, "its queries do not all read the same keys")
        labels, leaves = self.evaluator.origins(path)
        labels = labels.reshape(-1, *labels.shape[-2:])
        labels = (labels.mT if keys_last else labels)[groups[:, :, 0]]  # [batch, heads, keys, width]
        sources, offsets = labels // LEAF_SPAN, labels % LEAF_SPAN
        widths = torch.tensor([math.prod(self.evaluator.shape(leaf)) // (batch * keys) for leaf in leaves])[sources]
        index = offsets - widths * torch.arange(batch * keys).view(batch, 1, keys, 1)
        if (sources != sources[:1, :1, :1]).any() or (index != index[:1, :, :1]).any():
            raise Refusal(
                node,
                "its keys and values are not linear up-projections of one latent, as in DeepSeek-style attention: "
                "they are computed head by head",
            )
        pairs = zip(sources[0, 0, 0].tolist(), index[0, :, 0].T.tolist(), strict=True)
        return tuple(Column(leaves[source], tuple(heads)) for source, heads in pairs)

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


def _match(softmax: Node, scores: Scores, reader: _Reader) -> AttentionMatch:
    output = reader.value_product(softmax)
    products = tuple(map(reader.score_product, scores.products))
    keys = [column for product in products for column in product.columns]
    if all(column.shared for column in output.columns) and set(output.columns) <= set(keys):
        if not all(column.shared for column in keys):
            raise Refusal(softmax, "its heads share their values but not their keys")
        latent = None
    else:
        projected = [column.leaf for column in (*keys, *output.columns) if not column.shared]
        if reader.sizes[1] == 1:
            raise Refusal(softmax, "it has a single head, so nothing tells a latent from keys and values")
        if any(column.shared for column in output.columns) or all(column.shared for column in keys):
            raise Refusal(softmax, "its keys and values are separate projections that all heads share, not a latent")
        latent = find_latent(projected, reader.sizes[0] * reader.sizes[3])
        check_is_latent(latent, [product.row_operand for product in products])
    sinks = scores.sinks and reader.sinks(scores.sinks)
    masks = tuple(scores.masks)
    return AttentionMatch(softmax, reader.sizes, reader.heads_first, products, masks, sinks, output, latent)


def match_attention(softmax: Node) -> AttentionMatch | Refusal:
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
                return _match(softmax, scores, reader)
            except Refusal as refusal:
                refusals.insert(-1, refusal)
    return refusals[0]
