"""The rule for draft lengths: a step takes the drafts that give it the most expected tokens a second."""

import heapq
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import NamedTuple

from mixpass.runtime.drafting.cost import StepCost

PRIOR_WEIGHT = 8  # the guesses that a prior counts as
DECAY = 0.95  # of a guess's weight, with each later one
LEAST_CHANCE = 0.1  # of being accepted: a draft below it is not considered


@dataclass(slots=True)
class AcceptanceRate:
    """The share of a request's recent guesses that were right. It is near `prior` while there are few."""

    prior: float
    hits: float = 0.0
    guesses: float = 0.0

    @property
    def value(self) -> float:
        return (self.hits + PRIOR_WEIGHT * self.prior) / (self.guesses + PRIOR_WEIGHT)

    def record(self, hit: bool) -> None:
        self.hits, self.guesses = DECAY * self.hits + hit, DECAY * self.guesses + 1

    def fade(self, factor: float) -> None:
        self.hits, self.guesses = factor * self.hits, factor * self.guesses


class Offer(NamedTuple):
    """The drafts that one request could add to a step."""

    length: int  # of the request
    rates: Iterable[float]  # each draft's chance of being accepted, if those before it are
    draft_model: StepCost | None = None  # It runs once for each depth, on all requests that draft so deep.


def draft_lengths(offers: Sequence[Offer], rows: Sequence[int], cost: StepCost, budget: int) -> list[int]:
    """How many drafts to take from each offer. `rows` has the request's length for each row that runs in any case.

    Drafts are added likeliest first, and the best point on that way is kept. A draft that does not pay may be followed
    by one that does, since each further row finds more of its experts already read.
    """

    def ranked(index: int) -> Iterator[tuple[float, int]]:
        return zip(accumulate(offers[index].rates, operator.mul), repeat(index))

    def seconds(drafts: int) -> float:
        return cost.matmuls(len(rows) + drafts) + cost.unreplayed(len(rows), len(rows) + drafts) + other_seconds

    tokens, other_seconds = float(len(rows)), sum(map(cost.attention, rows))
    best_rate, best_count = tokens / seconds(0), 0
    taken, depths, rows_at_depth = list[int](), [0] * len(offers), dict[int, int]()
    for chance, index in heapq.merge(*map(ranked, range(len(offers))), reverse=True):
        if chance < LEAST_CHANCE or len(rows) + len(taken) >= budget:
            break
        length, _, draft_model = offers[index]
        taken.append(index)
        depths[index] += 1
        tokens, other_seconds = tokens + chance, other_seconds + cost.attention(length)
        if draft_model:
            before = rows_at_depth.get(depths[index], 0)
            rows_at_depth[depths[index]] = before + 1
            other_seconds += draft_model.matmuls(before + 1) - (draft_model.matmuls(before) if before else 0)
            other_seconds += draft_model.attention(length)
        if (rate := tokens / seconds(len(taken))) > best_rate:
            best_rate, best_count = rate, len(taken)
    for index in taken[best_count:]:
        depths[index] -= 1
    return depths
