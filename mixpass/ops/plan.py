"""A step's attention metadata, as the ops take it. One plan is made a step for all layers of the same kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mixpass.ops.addressing import Ints, Requests, Space, StepLayout, starts_of

# A longer window lies in the scheduler's pages, like dense attention. A pool of its own would set the whole window
# aside for each running request, however short, and each snapshot of a prefix would be as large.
LONGEST_POOLED_WINDOW = 1024


class HostPlan(NamedTuple):
    """A plan's integers as flat lists, which an op's schema can hold."""

    arrays: list[Ints]
    counts: list[int]
    workspace_tokens: int = 0


class Section(NamedTuple):
    """Consecutive requests that take the same path."""

    query_starts: Tensor
    lengths: Tensor
    requests: Tensor  # for each row
    visible: Tensor  # for each row, how many of its request's items it may read
    starts: Tensor  # prefill: where each request's keys begin in the workspace
    places: Tensor  # prefill: the slot of each workspace row; decode: the page table
    rows: int
    max_queries: int
    max_length: int


SECTION_TENSORS, SECTION_COUNTS = 6, 3
NO_PREFILL = [np.zeros(size, np.int32) for size in (1, 0, 0, 0, 0, 0)]  # the arrays of an empty section


class CachePlan(NamedTuple):
    """The rows of a step are `expanded`, then `absorbed`, which make the prefill head, then the `decode` tail."""

    slots: Tensor  # to write
    page_size: int
    expanded: Section
    absorbed: Section
    decode: Section

    @classmethod
    def unpack(cls, tensors: Sequence[Tensor], counts: Sequence[int], number: int = 0) -> "CachePlan":
        """The plan for the op's cache `number`."""
        tensor, count = (
            iter(tensors[number * (1 + 3 * SECTION_TENSORS) :]),
            iter(counts[number * (1 + 3 * SECTION_COUNTS) :]),
        )
        slots, page_size = next(tensor), next(count)
        fields = [tensor] * SECTION_TENSORS + [count] * SECTION_COUNTS
        return cls(slots, page_size, *(Section._make(map(next, fields)) for _ in range(3)))


def _keys(requests: Requests, window: int) -> Ints:
    """How many cached items each request's rows read between them."""
    return np.minimum(requests.lengths, requests.queries + window - 1) if window else requests.lengths


def _cache_plan(step: StepLayout, space: Space, expanded: int, window: int = 0) -> HostPlan:
    everyone, visible = step.requests(space), step.visible(space.ratio)
    row_starts, boundary = starts_of(everyone.queries), len(everyone.queries) - step.decodes
    arrays, counts = [everyone.last_slots(everyone.fresh)], [everyone.page_size]
    for first, last, in_place in (
        (0, expanded, False),
        (expanded, boundary, False),
        (boundary, len(row_starts) - 1, True),
    ):
        if first == last and not in_place:  # Every decode step comes here, so it skips numpy's overhead.
            arrays += NO_PREFILL
            counts += [0] * SECTION_COUNTS
            continue
        requests, rows = everyone[first:last], slice(row_starts[first], row_starts[last])
        lengths = requests.lengths if in_place else _keys(requests, window)
        places = requests.page_table if in_place else requests.last_slots(lengths)
        owners = step.owners[rows] - first
        arrays += [starts_of(requests.queries), lengths, owners, visible[rows], starts_of(lengths)[:-1], places]
        counts += [len(owners), int(requests.queries.max(initial=0)), int(lengths.max(initial=0))]
    return HostPlan(arrays, counts, int(_keys(everyone[:boundary], window).sum()))


@dataclass(frozen=True)
class AttentionKind:
    heads: int
    rank: int
    rope: int
    nope: int
    value: int
    expandable: bool  # false where attention has only an absorbed form
    window: int = 0
    top_k: int = 0  # keys that an indexer selects: entries if there are any, else tokens
    ratio: int = 0  # tokens for each entry of a second, compressed cache
    latents: int = 1  # In ordinary attention these are the KV heads: `rank` is a value's width and `rope` a key's.
    in_blocks: bool = False  # whether its indexer picks blocks of tokens
    note: str = field(default="", compare=False)  # for `explain`

    @property
    def space(self) -> Space:
        return Space(self.window if self.window <= LONGEST_POOLED_WINDOW else 0)

    @property
    def counts_places(self) -> bool:
        """Whether which keys a token reads depends on their places, and not only on their order."""
        return bool(self.window) or self.in_blocks

    def __str__(self) -> str:
        reads = f"sliding window of {self.window}" if self.window else "dense causal"
        if self.ratio:
            reads += f" with {f'the top {self.top_k} of its' if self.top_k else 'all'} entries of {self.ratio} tokens"
        elif self.top_k:
            reads = f"sparse top-{self.top_k}"
        if self.nope:
            latent = f"{self.latents} latents of" if self.latents > 1 else "latent"
            name, sizes = "MLA", f"{latent} {self.rank}, rope {self.rope}, nope {self.nope}"
        else:
            name = {1: "multi-query", self.heads: "multi-head"}.get(self.latents, "grouped-query") + " attention"
            sizes = f"{self.latents} KV head{'s' * (self.latents > 1)}, key {self.rope}"
        return f"{name}, {reads}; {self.heads} heads, {sizes}, value {self.value}" + f"; {self.note}" * bool(self.note)

    def _expanded_requests(self, requests: Requests) -> int:
        """How many leading requests to expand, by multiply-adds.

        Absorbing projects each query and pays the latent's width for each pair; expanding projects each key.
        """
        queries, keys = requests.queries, _keys(requests, self.window)
        pairs = queries * np.minimum(keys - (queries - 1) // 2, self.window or keys)
        savings = pairs * (2 * self.rank - self.nope - self.value) - (keys - queries) * self.rank * (
            self.nope + self.value
        )
        if self.top_k:  # the expanded kernel is dense
            savings = savings[: np.append(keys > self.top_k, True).argmax()]
        return int(starts_of(savings).argmax())

    def plan(self, step: StepLayout) -> HostPlan:
        space, prefills = self.space, len(step.tokens.queries) - step.decodes
        expanded = self._expanded_requests(step.requests(space)[:prefills]) if self.expandable and prefills else 0
        own = _cache_plan(step, space, expanded, self.window)
        if not self.ratio:
            return own
        entries = _cache_plan(step, Space(ratio=self.ratio), 0)
        return HostPlan(own.arrays + entries.arrays, own.counts + entries.counts, own[2] + entries[2])


@dataclass(frozen=True)
class IndexKind:
    """An indexer with a key for each `ratio` tokens."""

    ratio: int

    def plan(self, step: StepLayout) -> HostPlan:
        keys = step.requests(Space(ratio=self.ratio))
        arrays = [keys.last_slots(keys.fresh), keys.page_table, step.owners, step.visible(self.ratio), step.positions]
        return HostPlan(arrays, [keys.page_size, int(keys.lengths.max())])


@dataclass(frozen=True)
class GroupKind:
    """Groups that start every `ratio` tokens, each seen with the tokens before it: `span` in all."""

    ratio: int
    span: int

    def plan(self, step: StepLayout) -> HostPlan:
        tokens = step.requests(Space(self.span))
        owners, groups = completed_groups(step, self.ratio)
        positions = (groups[:, None] + 1) * self.ratio - np.arange(self.span, 0, -1)
        held = positions - (step.tokens.lengths - tokens.lengths)[owners, None]
        slots = np.where(positions >= 0, tokens.slots(owners[:, None], held.clip(0)), -1)
        written = tokens.last_slots(tokens.fresh)
        rows = np.minimum(np.arange(len(step.positions)), len(written) - 1)  # padding repeats the last real row's write
        return HostPlan([written[rows], slots, rows], [])


def completed_groups(step: StepLayout, ratio: int) -> tuple[Ints, Ints]:
    """The request and the number of each group that ends in this step.

    If none does, group -1 stands in, which is all zeros and is never stored: a kernel cannot run on no rows.
    """
    rows = np.flatnonzero((step.positions + 1) % ratio == 0)
    return (step.owners[rows], step.positions[rows] // ratio) if len(rows) else (np.array([0]), np.array([-1]))


Kind = AttentionKind | IndexKind | GroupKind
