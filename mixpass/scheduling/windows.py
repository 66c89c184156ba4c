"""Pages for caches that keep only each request's latest tokens."""

from dataclasses import dataclass, field

PAGE_SIZE = 16


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass
class Held:
    """A state slot's pages. They cover its tokens from `first`, a multiple of the page size, to `end`."""

    first: int = 0
    end: int = 0
    pages: list[int] = field(default_factory=list)


class WindowPages:
    """A page is freed once it has slid out of the window, so the pool's size depends on no request's length."""

    def __init__(self, window: int, state_slots: int, batch_tokens: int) -> None:
        self.window = window
        self.size = state_slots * (_pages_for(window - 1) + 2) + _pages_for(batch_tokens)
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

    def advance(self, chunks: list[tuple[int, int, int]]) -> list[Held]:
        """The pages for a step's chunks, each a (state slot, start, end). A start of 0 begins a new request."""
        for held in self._last_step:
            self._drop(held, max(0, held.end - self.window + 1 - held.first) // PAGE_SIZE)
        self._last_step = []
        for state_slot, start, end in chunks:
            held = self._state_slots.setdefault(state_slot, Held())
            if start == 0:
                self._drop(held, len(held.pages))
                held.first = held.end = 0
            assert start == held.end, "a window cannot be rolled back"
            held.pages += [self._take() for _ in range(_pages_for(end - held.first) - len(held.pages))]
            held.end = end
            self._last_step.append(held)
        return self._last_step
