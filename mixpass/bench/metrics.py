"""From the times of tokens to throughput and latency."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Timing(NamedTuple):
    """One request. Times are seconds from the start of the run."""

    arrival: float
    prompt_tokens: int
    token_times: list[float]


class Metrics(NamedTuple):
    """Times are in seconds, and None if the window holds no sample of them."""

    tokens_per_second: float
    first_token_median: float | None
    first_token_p99: float | None
    per_token_median: float | None
    per_token_p99: float | None
    longest_gap: float | None
    longest_wait: float | None


@dataclass(frozen=True)
class Run:
    requests: list[Timing]
    start: float  # tokens count if they came after `start`, and no later than `end`
    end: float
    counters: dict[str, int]  # what `engine.stats` gained in that window

    @cached_property
    def metrics(self) -> Metrics:
        tokens, waits, paces, longest_gaps = 0, [], [], []
        for arrival, _, token_times in self.requests:
            times = np.array(token_times)
            inside = (self.start < times) & (times <= self.end)
            tokens += int(inside.sum())
            if inside[:1].any():
                waits.append(times[0] - arrival)
            if len(gaps := np.diff(times)[inside[1:]]):
                paces.append(gaps.mean())
                longest_gaps.append(gaps.max())
        return Metrics(
            tokens_per_second=tokens / (self.end - self.start),
            first_token_median=_percentile(waits, 50),
            first_token_p99=_percentile(waits, 99),
            per_token_median=_percentile(paces, 50),
            per_token_p99=_percentile(paces, 99),
            longest_gap=_percentile(longest_gaps, 100),
            longest_wait=_percentile(waits, 100),
        )


def _percentile(samples: list[float], percent: int) -> float | None:
    return float(np.percentile(samples, percent)) if samples else None
