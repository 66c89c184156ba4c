"""Where a step's requests keep their tokens. All of it is worked out on the host, in numpy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]


class Space(NamedTuple):
    """How a cache's slots are handed out.

    By default each token has one, in the scheduler's pages. With a `ratio`, each full group of that many tokens has
    one entry there, in the page of its last token. With a `window`, only that many recent tokens are kept, in pages
    of their own.
    """

    window: int = 0
    ratio: int = 1

    def slots_per_page(self, page_size: int) -> int:
        return -(-page_size // self.ratio)


def starts_of(counts: Ints) -> Ints:
    """Where each run of `counts` items starts, and their total as a last entry."""
    return np.concatenate([[0], np.cumsum(counts)])


@dataclass(frozen=True)
class Requests:
    """The requests of a step in row order, seen in one space. Its items are tokens or entries."""

    queries: Ints  # rows in this step
    fresh: Ints  # items written in this step
    lengths: Ints  # items that the page table covers, the fresh ones included
    page_table: Ints
    page_size: int

    def __getitem__(self, part: slice) -> "Requests":
        return Requests(self.queries[part], self.fresh[part], self.lengths[part], self.page_table[part], self.page_size)

    def last_items(self, counts: Ints) -> tuple[Ints, Ints]:
        """The request and the number of the last `counts` items of each request."""
        owners = np.repeat(np.arange(len(counts)), counts)
        return owners, np.arange(len(owners)) + (self.lengths - np.cumsum(counts))[owners]

    def slots(self, owners: Ints, items: Ints) -> Ints:
        pages, offsets = np.divmod(items, self.page_size)
        return self.page_table[owners, pages] * self.page_size + offsets

    def last_slots(self, counts: Ints) -> Ints:
        return self.slots(*self.last_items(counts))

    def padded(self, spare: int) -> "Requests":
        """A copy with padding requests, each of one row that reads nothing and writes nothing."""
        ones = np.ones(spare, np.int64)
        counts = np.append(self.queries, ones), np.append(self.fresh, 0 * ones), np.append(self.lengths, 0 * ones)
        return Requests(*counts, np.pad(self.page_table, ((0, spare), (0, 0))), self.page_size)

    def entries(self, ratio: int) -> "Requests":
        """These requests' groups of `ratio` tokens."""
        lengths = self.lengths // ratio
        fresh = lengths - (self.lengths - self.fresh) // ratio
        per_page = Space(ratio=ratio).slots_per_page(self.page_size)
        if self.page_size % ratio == 0:
            return Requests(self.queries, fresh, lengths, self.page_table, per_page)
        # Pages then hold unequal numbers of entries, so the table lists each entry as a page of its own.
        pages, offsets = np.divmod(np.arange(1, max(1, lengths.max()) + 1) * ratio - 1, self.page_size)
        table = self.page_table[:, np.minimum(pages, self.page_table.shape[1] - 1)] * per_page + offsets // ratio
        return Requests(self.queries, fresh, lengths, table, 1)


@dataclass(frozen=True)
class StepLayout:
    """The last `decodes` requests read the cache in place; the others go through the prefill workspace."""

    tokens: Requests
    windows: Mapping[int, Requests]
    decodes: int
    owners: Ints  # for each row, its request
    positions: Ints  # and its place there

    def requests(self, space: Space) -> Requests:
        if space.window:
            return self.windows[space.window]
        return self.tokens if space.ratio == 1 else self.tokens.entries(space.ratio)

    def padded(self, spare: int) -> "StepLayout":
        """A copy with padding decode rows, at position -1."""
        tokens, windows = self.tokens.padded(spare), {size: held.padded(spare) for size, held in self.windows.items()}
        return StepLayout(tokens, windows, self.decodes + spare, *tokens.last_items(tokens.queries))

    def visible(self, ratio: int) -> Ints:
        """For each row, how many groups of `ratio` tokens are complete."""
        return (self.positions + 1) // ratio
