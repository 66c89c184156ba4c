"""Keeps the state that lies outside the pages, as bytes, in pages of the cache."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixpass.runtime.execution.transfer import in_one_copy

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Extent(NamedTuple):
    size: int  # in bytes
    device: torch.device


def as_pages(cache: Tensor, count: int) -> Tensor:
    """A row for each page, in the widest words that divide it, since torch copies indexed rows a word at a time."""
    rows = cache.view(count, -1).view(torch.uint8)
    return rows.view(WORDS[math.gcd(rows.shape[1], 8)])


class SnapshotStore:
    """A page has a share of each paged cache. Each part of a snapshot lies in one cache, in a run of its pages."""

    def __init__(self, parts: Mapping[Hashable, Extent], shares: Sequence[Extent]) -> None:
        self.caches: list[Tensor] = []  # set once they are allocated, each `as_pages`
        self._places: dict[Hashable, tuple[int, slice]] = {}
        self._indices: dict[Hashable, Tensor] = {}
        used = [0] * len(shares)
        for name, part in sorted(parts.items(), key=lambda item: -item[1].size):
            near = [number for number, share in enumerate(shares) if share.device == part.device]
            end, cache = min(
                (used[each] - (-part.size // shares[each].size), each) for each in near or range(len(used))
            )
            self._places[name], used[cache] = (cache, slice(used[cache], end)), end
        self.pages = max(used, default=0)  # that a snapshot fills

    def start_step(self) -> None:
        self._indices = {}

    def index(self, pages: Sequence[int], device: torch.device) -> Tensor:
        """Each list goes to a device once in a step, however many layers use it."""
        if (key := (device, *pages)) not in self._indices:
            self._indices[key] = in_one_copy([np.array(pages, np.int64)], device)[0]
        return self._indices[key]

    def _find(self, part: Hashable, pages: Sequence[int]) -> tuple[Tensor, Tensor]:
        number, run = self._places[part]
        return self.caches[number], self.index(pages, self.caches[number].device)[run]

    def write(self, part: Hashable, pages: Sequence[int], state: Tensor) -> None:
        cache, index = self._find(part, pages)
        rows = cache.new_empty(len(index), cache.shape[1])
        _start_as(rows, state).copy_(state)
        cache.index_copy_(0, index, rows)

    def read(self, part: Hashable, pages: Sequence[int], state: Tensor) -> Tensor:
        """Fills `state`, and returns it."""
        cache, index = self._find(part, pages)
        return state.copy_(_start_as(cache.index_select(0, index), state))


def _start_as(rows: Tensor, state: Tensor) -> Tensor:
    return rows.view(-1).view(torch.uint8)[: state.nbytes].view(state.dtype).view(state.shape)
