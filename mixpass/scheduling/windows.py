"""Pages for caches that keep only each request's latest tokens."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixpass.scheduling.job import MOST_DRAFTS

PAGE_SIZE = 16


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def pages_in_snapshot(window: int) -> int:
    """The most pages that hold what a token reads of those before it."""
    return _pages_for(window - 1) + 1


def pool_size(window: int, state_slots: int, batch_tokens: int) -> int:
    return state_slots * (_pages_for(window - 1 + MOST_DRAFTS) + 2) + _pages_for(batch_tokens)


class Span(NamedTuple):
    """The tokens that a step adds to a state slot. The slot's next span may start anywhere among the last `drafts`."""

    state_slot: int
    start: int
    end: int
    drafts: int = 0
    restored: bool = False  # whether a snapshot will fill the pages before `start`


@dataclass
class Held:
    """A state slot's pages. They cover its tokens from `first`, a multiple of the page size, to `end`."""

    first: int = 0
    end: int = 0
    pages: list[int] = field(default_factory=list)
    settled: int = 0  # `end`, less the drafts


class WindowPages:
    """A page is freed once it has slid out of the window, so the pool's size depends on no request's length."""

    def __init__(self, window: int, state_slots: int, batch_tokens: int) -> None:
        self.window = window
        self.size = pool_size(window, state_slots, batch_tokens)
        self._state_slots: dict[int, Held] = {}
        self._last_step: list[Held] = []
        self._free: list[int] = []
        self._touched = 0

    @property
    def used(self) -> int:
        return self._touched - len(self._free)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        assert self._touched < self.size, "more state slots or tokens than the pool was made for"
        self._touched += 1
        return self._touched - 1

    def _drop(self, held: Held, pages: int) -> None:
        self._free += held.pages[:pages]
        del held.pages[:pages]
        held.first += pages * PAGE_SIZE

    def _first_read(self, position: int) -> int:
        """The start of the first page that the token at this position reads."""
        return max(0, position - self.window + 1) // PAGE_SIZE * PAGE_SIZE

    def before(self, state_slot: int, position: int) -> list[int]:
        """The pages that hold the window before a position of the last step."""
        held = self._state_slots[state_slot]
        return held.pages[(self._first_read(position) - held.first) // PAGE_SIZE : _pages_for(position - held.first)]

    def advance(self, chunks: Iterable[tuple[Any, ...]]) -> list[Held]:
        """The pages for a step's chunks, each a `Span`. A start of 0 begins a new request, as a snapshot does."""
        for held in self._last_step:
            self._drop(held, (self._first_read(held.settled) - held.first) // PAGE_SIZE)
        self._last_step = []
        for state_slot, start, end, drafts, restored in itertools.starmap(Span, chunks):
            held = self._state_slots.setdefault(state_slot, Held())
            if start == 0 or restored:
                self._drop(held, len(held.pages))
                held.first, held.settled, held.end = self._first_read(start), start, start
            assert held.settled <= start <= held.end, "only drafts can be taken back"
            needed = _pages_for(end - held.first)
            self._free += held.pages[needed:]
            held.pages[needed:] = [self._take() for _ in range(needed - len(held.pages))]
            held.end, held.settled = end, end - drafts
            self._last_step.append(held)
        return self._last_step
