"""Decides what attention keeps of each token.

Each run of consecutive heads reads one row: a latent and a rope key. If keys and values are linear in something
narrower, that is the latent. Otherwise the value itself is, and the key stands in the place of the rope key.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from mixpass.patterns.columns import Column, ColumnReader, Entry, Leaf
from mixpass.patterns.evaluate import Path
from mixpass.patterns.graph import Refusal, Size, numel, shape
from mixpass.patterns.latent import (
    check_is_latent,
    find_latent,
    has_bias,
    is_batched_projection,
    is_hidden_state,
    nearest_projections,
    not_linear,
    projected_inputs,
)

Input = tuple[Node, int]  # what an up-projection reads, and which of its matrices if it is batched


@dataclass(frozen=True)
class Row:
    heads: range
    latent: tuple[Entry, ...]
    rope: tuple[Entry, ...]
    inputs: Mapping[Input, tuple[Entry, ...]] = field(default_factory=dict)  # none if there is no up-projection


class Unabsorbed(NamedTuple):
    """A latent that would have been a smaller cache."""

    rank: int
    rope: int
    reason: str


@dataclass(frozen=True)
class Cached:
    """`scored` are the key's columns that come from the latent. The others are the rope key."""

    rows: tuple[Row, ...]
    scored: tuple[int, ...]
    unabsorbed: Unabsorbed | None = None

    @property
    def width(self) -> int:
        return sum(len(row.latent) + len(row.rope) for row in self.rows)


def part_of(leaf: Leaf, at: int) -> int:
    """Which matrix of a batched up-projection gives this number."""
    return at // leaf.inner


def _runs(reads: Sequence[Hashable]) -> list[range]:
    """The longest equal runs of heads that read the same."""
    size = math.gcd(*(len(list(run)) for _, run in itertools.groupby(reads)))
    return [range(first, first + size) for first in range(0, len(reads), size)]


def _entries(columns: Iterable[Column], head: int) -> tuple[Entry, ...]:
    return tuple(column.entry(head) for column in columns)


def _leaves(columns: Iterable[Column]) -> list[Leaf]:
    return list(dict.fromkeys(itertools.chain.from_iterable(column.leaves for column in columns)))


@dataclass(frozen=True)
class Operands:
    """One softmax's operands. Each of `tokens` has a key and a value."""

    softmax: Node
    queries: Sequence[Node]
    keys: Sequence[Column]
    values: Sequence[Column]
    tokens: Size
    reader: ColumnReader
    has_sinks: bool
    capped: bool

    @property
    def heads(self) -> range:
        return range(len(self.values[0].index))

    def _others(self, scored: Sequence[int]) -> list[Column]:
        taken = set(scored)
        return [column for at, column in enumerate(self.keys) if at not in taken]

    @cached_property
    def _tied(self) -> tuple[int, ...]:
        """Where the values are among the key's columns, if they all are, as in a model written in absorbed form."""
        tied = len(values := set(self.values)) == len(self.values) and values <= set(self.keys)
        return tuple(map(self.keys.index, self.values)) if tied else ()

    @cached_property
    def _kv_heads(self) -> list[range]:
        columns = [*self.keys, *self.values]
        return _runs(list(zip(*(each.leaves for each in columns), *(each.index for each in columns), strict=True)))

    @property
    def plain_width(self) -> int:
        return len(self._kv_heads) * (len(self.keys) + len(self.values) - len(self._tied))

    def as_they_are(self) -> Cached:
        rope = self._others(self._tied)
        rows = (Row(run, _entries(self.values, run[0]), _entries(rope, run[0])) for run in self._kv_heads)
        return Cached(tuple(rows), self._tied)

    def _check_biases(self, scored: Sequence[int], inputs: set[Node]) -> None:
        """A key bias moves all of a row's scores alike, and a value bias is weighted by 1. Neither is always so."""
        in_keys, in_values = (
            has_bias([leaf.node for leaf in _leaves(columns)], inputs)
            for columns in ([self.keys[at] for at in scored], self.values)
        )
        if self.has_sinks and (in_keys or in_values):
            raise Refusal(self.softmax, "it has both attention sinks and a bias in its up-projection")
        if self.capped and in_keys:
            raise Refusal(self.softmax, "it has both soft-capped scores and a bias in its keys' up-projection")

    def one_latent(self) -> Cached:
        if all(column.shared for column in self.values) and self._tied:
            if not all(column.shared for column in self.keys):
                raise Refusal(self.softmax, "its heads share their values but not their keys")
            return self.as_they_are()
        if len(self.heads) == 1:
            raise Refusal(self.softmax, "it has a single head, so nothing tells a latent from keys and values")
        scored = tuple(at for at, column in enumerate(self.keys) if not column.shared)
        if not scored or any(column.shared for column in self.values):
            raise Refusal(
                self.softmax, "its keys and values are separate projections that all heads share, not a latent"
            )
        leaves = _leaves([*(self.keys[at] for at in scored), *self.values])
        if head_by_head := [leaf.node for leaf in leaves if leaf.inner != leaf.width]:
            raise not_linear(head_by_head[0])
        node = find_latent([leaf.node for leaf in leaves], self.tokens)
        check_is_latent(node, self.queries)
        self._check_biases(scored, {node})
        rank = int(sympy.cancel(sympy.sympify(numel(node)) / self.tokens))
        leaf = Leaf(node, rank, rank)
        latent = tuple(Entry(leaf, at) for at in range(leaf.width))
        return Cached((Row(self.heads, latent, _entries(self._others(scored), 0), {(node, 0): latent}),), scored)

    def _inputs(self, leaf: Leaf) -> list[dict[Input, tuple[Entry, ...]]]:
        """For each of the leaf's parts, the latents that it is affine in."""
        if leaf.inner != leaf.width and not is_batched_projection(leaf.node, self.tokens, leaf.inner):
            raise not_linear(leaf.node)
        parts = leaf.width // leaf.inner
        found: list[dict[Input, tuple[Entry, ...]]] = [{} for _ in range(parts)]
        for node in leaf.node.all_input_nodes[:1] if parts > 1 else projected_inputs(leaf.node, self.tokens):
            columns = self.reader.read(leaf.node, Path(node, (), 1), False, torch.arange(parts)[None])
            for source in _leaves(columns):
                check_is_latent(source.node, self.queries)
            for part, own in enumerate(found):
                own[node, part] = _entries(columns, part)
        return found

    def several_latents(self) -> Cached:
        """A run of heads caches all the latents that it reads, side by side."""
        inputs = {leaf: self._inputs(leaf) for leaf in _leaves(self.values)}
        for leaf in _leaves(column for column in self.keys if not column.shared):
            with suppress(Refusal):  # a rope key for each run of heads
                inputs[leaf] = self._inputs(leaf)
        scored = tuple(at for at, key in enumerate(self.keys) if not key.shared and inputs.keys() >= set(key.leaves))
        projected, rope = [*(self.keys[at] for at in scored), *self.values], self._others(scored)

        def read_by(heads: Iterable[int]) -> dict[Input, tuple[Entry, ...]]:
            entries = (entry for head in heads for entry in _entries(projected, head))
            parts = dict.fromkeys((leaf, part_of(leaf, at)) for leaf, at in entries)
            return {name: latent for leaf, part in parts for name, latent in inputs[leaf][part].items()}

        rows = []
        for run in _runs([(frozenset(read_by([head]).values()), _entries(rope, head)) for head in self.heads]):
            own = read_by(run)
            latent = tuple(dict.fromkeys(itertools.chain.from_iterable(own.values())))
            rows.append(Row(run, latent, _entries(rope, run[0]), own))
        if not scored or len({len(row.latent) for row in rows}) > 1:
            raise Refusal(self.softmax, "its heads do not read latents of one width")
        self._check_biases(scored, {node for row in rows for node, _ in row.inputs})
        return Cached(tuple(rows), scored)

    def unabsorbed(self, reason: str) -> Unabsorbed | None:
        """The latent, if all that is projected into the keys or into the values is this layer's, and not its input."""
        layer, widths = self.softmax.meta.get("layer"), dict[Node, int]()
        for columns in self.keys, self.values:
            rows = nearest_projections([leaf.node for leaf in _leaves(key for key in columns if not key.shared)])
            sources = {Path.behind(row).source: row for row in rows}
            own = [
                each for each in sources if each.meta.get("layer") == layer and not is_hidden_state(each, self.queries)
            ]
            if len(own) == len(sources):
                widths |= {source: shape(row)[-1] for source, row in sources.items()}
        rope = sum(column.shared for column in self.keys)
        return Unabsorbed(sum(widths.values()), rope, reason) if widths else None


def smallest_cache(operands: Operands) -> Cached:
    reasons = []
    for absorb in operands.one_latent, operands.several_latents:
        try:
            cached = absorb()
        except Refusal as refusal:
            reasons.append(refusal.reason)
        else:
            return cached if cached.width <= operands.plain_width else operands.as_they_are()
    plain, lost = operands.as_they_are(), operands.unabsorbed(reasons[0])
    return replace(plain, unabsorbed=lost) if lost and lost.rank + lost.rope < plain.width else plain
