"""The engine of a sharded model. Each rank has one, and they take the same steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as hf

from mixpass.hf.ranks import Ranks
from mixpass.runtime.engine import Engine
from mixpass.runtime.request import Request
from mixpass.runtime.settings import is_stock


@dataclass(eq=False)
class _OnAnyRank:
    """A row stops if the criterion says so on any rank."""

    criterion: Any
    ranks: Ranks

    def __call__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        own = torch.as_tensor(self.criterion(input_ids, *args, **kwargs)).tolist()
        return torch.tensor(self.ranks.share("a stopping criterion", own), device=input_ids.device).bool().any(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "criterion"), name)


class _TimeUpOnAnyRank(_OnAnyRank, hf.MaxTimeCriteria):
    """Its class decides a request's `finish_reason`."""


def agreed_criteria(criteria: Iterable[Any], ranks: Ranks) -> list[Any]:
    """transformers' own depend on the tokens alone, but for the one that reads a clock."""

    def agreed(criterion: Any) -> Any:
        if isinstance(criterion, _OnAnyRank):
            return criterion
        if isinstance(criterion, hf.MaxTimeCriteria):
            return _TimeUpOnAnyRank(criterion, ranks)
        return criterion if is_stock(criterion) else _OnAnyRank(criterion, ranks)

    return list(map(agreed, criteria))


def _common_seed(ranks: Ranks, subject: str, needed: bool) -> int:
    """From the first rank's generator, so that `torch.manual_seed` there decides it."""
    return ranks.gather(subject, int(torch.randint(1 << 62, (), device="cpu")) if needed else 0)[0]


@contextmanager
def common_random_numbers(ranks: Ranks, device: torch.device, samples: bool) -> Iterator[None]:
    """For transformers' own loops, which draw from torch's global generator."""
    seed = _common_seed(ranks, "transformers' own loop", samples)
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        (torch.cuda.default_generators[device.index] if devices else torch.default_generator).manual_seed(seed)
        yield


def _terms(request: Request) -> tuple[Any, ...]:
    ends = sorted(request.settings.end_tokens) if request.settings else None
    return list(request.ids), request.max_length, request.seed, ends


class ShardedEngine(Engine):
    """Makes the ranks agree on what could differ for a request: its random numbers, and when it stops."""

    def enqueue(self, requests: list[Request]) -> None:
        ranks = self.ranks
        # A rank that ended a request before the others would leave them waiting in a step that it never takes.
        ranks.require_same("their new requests", list(map(_terms, requests)))
        unseeded = [each for each in requests if each.settings and each.settings.do_sample and each.seed is None]
        for seed, request in enumerate(unseeded, _common_seed(ranks, "a new request", bool(unseeded))):
            request.seed = seed
        for request in requests:
            settings = request.settings
            if settings and (criteria := tuple(agreed_criteria(settings.criteria, ranks))) != settings.criteria:
                request.settings = replace(settings, criteria=criteria)
        super().enqueue(requests)
