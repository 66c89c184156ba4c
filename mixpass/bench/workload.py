"""What arrives, and when."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixpass.errors import RequestError

Lengths = int | tuple[int, int]  # one length, or the least and the most


class Arrival(NamedTuple):
    time: float  # seconds from the start
    prompt: int | list[int]  # so many random ids, or these ids
    new_tokens: int  # exactly: end tokens are ignored


@dataclass(frozen=True)
class Workload:
    arrivals: Sequence[Arrival]
    concurrency: int | None = None  # while so many are unfinished, the next arrival is put off
    shared_prefix: int = 0  # random ids that go before every prompt
    seed: int = 0  # of the random ids

    def __post_init__(self) -> None:
        if not self.arrivals:
            raise RequestError("a workload needs at least one request")
        if self.concurrency is not None and self.concurrency < 1:
            raise RequestError(f"concurrency must be at least 1, not {self.concurrency}")

    def with_ids(self, vocab_size: int) -> list[tuple[float, list[int], int]]:
        """The arrivals in order of time, each with its whole prompt."""
        rng, vocabulary = random.Random(self.seed), range(vocab_size)
        prefix = rng.choices(vocabulary, k=self.shared_prefix)
        return [
            (time, prefix + (rng.choices(vocabulary, k=prompt) if isinstance(prompt, int) else prompt), new_tokens)
            for time, prompt, new_tokens in sorted(self.arrivals, key=lambda arrival: arrival.time)
        ]


def synthetic(
    requests: int,
    prompt_tokens: Lengths,
    new_tokens: Lengths,
    *,
    rate: float | None = None,
    concurrency: int | None = None,
    shared_prefix: int = 0,
    seed: int = 0,
) -> Workload:
    """Poisson arrivals at `rate` a second, or else all at once. Lengths are uniform, and do not depend on the rate."""
    rng = random.Random(f"arrivals {seed}")

    def draw(lengths: Lengths) -> int:
        return lengths if isinstance(lengths, int) else rng.randint(*lengths)

    arrivals, time = [], 0.0
    for _ in range(requests):
        arrivals.append(Arrival(time, draw(prompt_tokens), draw(new_tokens)))
        pause = rng.expovariate(1)
        time += 0 if rate is None else pause / rate
    return Workload(arrivals, concurrency, shared_prefix, seed)
