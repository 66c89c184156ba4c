"""A step's boundaries and slots, worked out once on the host for all attention layers of one kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class AttentionKind:
    """What a plan depends on. `expandable` is false where attention only has an absorbed form."""

    heads: int
    rank: int
    rope: int
    nope: int
    value: int
    window: int
    expandable: bool

    def saving_by_expanding(self, queries: Ints, keys: Ints) -> Ints:
        """Multiply-adds for each head, absorbed less expanded.

        Absorbing projects each query and pays the latent's width for each pair; expanding projects each key.
        """
        projection = self.rank * (self.nope + self.value)
        pairs = queries * np.minimum(keys - (queries - 1) // 2, self.window or keys)
        return pairs * (2 * self.rank - self.nope - self.value) - (keys - queries) * projection


class Section(NamedTuple):
    """Consecutive requests that take the same path."""

    query_starts: Tensor
    lengths: Tensor
    requests: Tensor  # for each row
    starts: Tensor  # prefill: where each request's keys begin in the workspace
    places: Tensor  # prefill: the slot of each workspace row; decode: the page table
    rows: int
    max_queries: int
    max_length: int


SECTION_TENSORS, SECTION_COUNTS = 5, 3


class Plan(NamedTuple):
    """The rows of a step are `expanded`, then `absorbed`, which make the prefill head, then the `decode` tail."""

    slots: Tensor
    page_size: int
    expanded: Section
    absorbed: Section
    decode: Section

    @classmethod
    def unpack(cls, tensors: Sequence[Tensor], counts: Sequence[int]) -> "Plan":
        """From the flat lists that an operator can take."""
        sections = (
            Section._make(
                [*tensors[1 + i * SECTION_TENSORS :][:SECTION_TENSORS], *counts[1 + i * SECTION_COUNTS :][:3]]
            )
            for i in range(3)
        )
        return cls(tensors[0], counts[0], *sections)


@dataclass(frozen=True)
class Requests:
    """The requests of a step, in row order."""

    queries: Ints  # new tokens
    lengths: Ints  # tokens in all, the new ones included
    page_table: Ints
    page_size: int

    def __getitem__(self, part: slice) -> "Requests":
        return Requests(self.queries[part], self.lengths[part], self.page_table[part], self.page_size)

    def last_positions(self, counts: Ints) -> tuple[Ints, Ints]:
        """The request and the position of the last `counts` tokens of each request."""
        owners = np.repeat(np.arange(len(counts)), counts)
        return owners, np.arange(len(owners)) + (self.lengths - np.cumsum(counts))[owners]

    def last_slots(self, counts: Ints) -> Ints:
        owners, positions = self.last_positions(counts)
        pages, offsets = np.divmod(positions, self.page_size)
        return self.page_table[owners, pages] * self.page_size + offsets

    def keys(self, window: int) -> Ints:
        """How many cached tokens each request's rows read between them."""
        return np.minimum(self.lengths, self.queries + window - 1) if window else self.lengths


def _starts(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)])


def _section(requests: Requests, lengths: Ints, places: Ints) -> tuple[list[Ints], list[int]]:
    queries = requests.queries
    arrays = [_starts(queries), lengths, np.repeat(np.arange(len(queries)), queries), _starts(lengths)[:-1], places]
    return arrays, [int(queries.sum()), int(queries.max(initial=0)), int(lengths.max(initial=0))]


def make_plan(kind: AttentionKind, requests: Requests, decodes: int) -> tuple[list[Ints], list[int]]:
    """The arrays and counts of a `Plan` whose last `decodes` requests read the cache in place."""
    boundary = len(requests.queries) - decodes
    keys = requests.keys(kind.window)
    savings = _starts(kind.saving_by_expanding(requests.queries[:boundary], keys[:boundary]))
    expanded = int(savings.argmax()) if kind.expandable else 0
    arrays, counts = [requests.last_slots(requests.queries)], [requests.page_size]
    sections = [
        _section(requests[part], keys[part], requests[part].last_slots(keys[part]))
        for part in (slice(expanded), slice(expanded, boundary))
    ]
    tail = requests[boundary:]
    for section_arrays, section_counts in (*sections, _section(tail, tail.lengths, tail.page_table)):
        arrays += section_arrays
        counts += section_counts
    return [array.astype(np.int32) for array in arrays], counts
