"""Where each column of attention's keys and values comes from."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mixpass.patterns.evaluate import LEAF_SPAN, Evaluator, Path
from mixpass.patterns.graph import Refusal


@dataclass(frozen=True, eq=False)
class Leaf:
    """A node with `width` numbers for each key. Its elements are ordered [batch, width // inner, keys, inner]."""

    node: Node
    width: int
    inner: int


class Entry(NamedTuple):
    """One of the numbers that a leaf has for each key."""

    leaf: Leaf
    at: int


@dataclass(frozen=True)
class Column:
    """One column of the keys or values: head `h` reads number `index[h]` of `leaves[h]`."""

    leaves: tuple[Leaf, ...]
    index: tuple[int, ...]

    @property
    def shared(self) -> bool:
        return len(set(self.index)) == len(set(self.leaves)) == 1

    def entry(self, head: int) -> Entry:
        return Entry(self.leaves[head], self.index[head])


class ColumnReader:
    """Reads labels for `batch` sequences of `keys` keys. With `any_join`, it looks through joins of heads too."""

    def __init__(self, evaluator: Evaluator, batch: int, keys: int, any_join: bool) -> None:
        self.evaluator, self.batch, self.keys, self.any_join = evaluator, batch, keys, any_join
        self._leaves: dict[tuple[Node, int], Leaf] = {}

    def _leaf(self, node: Node, inner: int) -> Leaf:
        """A single key gives an `inner` of 0, and its numbers lie together."""
        width = math.prod(self.evaluator.shape(node)) // (self.batch * self.keys)
        return self._leaves.setdefault((node, inner or width), Leaf(node, width, inner or width))

    def read(self, node: Node, path: Path, keys_last: bool, groups: Tensor) -> tuple[Column, ...]:
        """The columns of an operand of the matmul `node`. `groups` [batch, heads] says which matrix each head reads."""
        labels, nodes = self.evaluator.origins(path, self.any_join)
        labels = labels.reshape(-1, *labels.shape[-2:])
        labels = (labels.mT if keys_last else labels)[groups]  # [batch, heads, keys, width]
        sources, offsets = labels[0, :, 0] // LEAF_SPAN, labels[0, :, 0] % LEAF_SPAN
        steps = labels[0, :, min(1, self.keys - 1)] - labels[0, :, 0]
        leaves = {at: self._leaf(nodes[at], int(steps[sources == at][0])) for at in sources.unique().tolist()}
        if all(leaf.inner > 0 and leaf.width and leaf.width % leaf.inner == 0 for leaf in leaves.values()):
            sizes = [(leaves[at].width, leaves[at].inner) if at in leaves else (1, 1) for at in range(len(nodes))]
            width, inner = torch.tensor(sizes)[sources].unbind(2)
            outer, within = offsets // (self.keys * inner), offsets % (self.keys * inner)
            expected = labels[:1, :, :1] + torch.arange(self.keys)[:, None] * inner[:, None]
            expected = expected + torch.arange(self.batch).view(-1, 1, 1, 1) * self.keys * width[:, None]
            if torch.equal(labels, expected) and (within < inner).all():
                pairs = zip(sources.T.tolist(), (outer * inner + within).T.tolist(), strict=True)
                return tuple(Column(tuple(map(leaves.__getitem__, own)), tuple(index)) for own, index in pairs)
        raise Refusal(node, "its keys are shuffled: each key and each value must come from its own token")
