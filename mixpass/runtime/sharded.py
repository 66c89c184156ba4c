"""The engine of a sharded model. Each rank has one, and they take the same steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers as hf

from mixpass.errors import MixpassError, RequestError
from mixpass.hf.ranks import Ranks
from mixpass.runtime.engine import Engine
from mixpass.runtime.request import Request
from mixpass.runtime.settings import is_stock
from mixpass.runtime.step import Step

FOREVER = timedelta(days=3650)  # An idle server makes no calls.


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
    """A `MaxTimeCriteria` still, so that the request's `finish_reason` is "length"."""


def agreed_criteria(criteria: Iterable[Any], ranks: Ranks) -> list[Any]:
    """Wraps the criteria that could differ by rank: a caller's own, and the one that reads a clock."""

    def agreed(criterion: Any) -> Any:
        if isinstance(criterion, _OnAnyRank):
            return criterion
        if isinstance(criterion, hf.MaxTimeCriteria):
            return _TimeUpOnAnyRank(criterion, ranks)
        return criterion if is_stock(criterion) else _OnAnyRank(criterion, ranks)

    return list(map(agreed, criteria))


def _common_seed(ranks: Ranks, subject: str, needed: bool) -> int:
    """A seed from the first rank's generator, so that `torch.manual_seed` there decides it."""
    return ranks.gather(subject, int(torch.randint(1 << 62, (), device="cpu")) if needed else 0)[0]


@contextmanager
def common_random_numbers(ranks: Ranks, device: torch.device, samples: bool) -> Iterator[None]:
    """Seeds torch's global generator alike on every rank, for transformers' own loops."""
    seed = _common_seed(ranks, "transformers' own loop", samples)
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        (torch.cuda.default_generators[device.index] if devices else torch.default_generator).manual_seed(seed)
        yield


def _terms(request: Request) -> tuple[Any, ...]:
    return list(request.ids), request.max_length, request.seed, sorted(request.settings.end_tokens)


class ShardedEngine(Engine):
    """Makes the ranks agree on what could differ for a request: its random numbers, and when it stops.

    Either every rank makes the same calls, or, after `elect_leader`, the first makes them and the others `follow`.
    """

    _broadcasts = False  # whether a call must first be sent to the other ranks; not from inside one that was
    _resident: dict[str, Any] | None = None

    def elect_leader(self, resident: dict[str, Any], give_up: Callable[[Exception], NoReturn]) -> None:
        """Call it on every rank. One thread of the first may then `enqueue`, `step` and `finish`.

        `resident` are the settings that each rank has its own copy of, such as the tokenizer. They are sent by name.
        After a fault the ranks may be anywhere in a step, so `give_up` must end the process.
        """
        self._resident, self._give_up = resident, give_up
        self._channel: Any = dist.new_group(list(self.ranks.members), FOREVER, "gloo")
        self._broadcasts = dist.get_rank() == self.ranks.members[0]

    def make_request(self, *args: Any, **settings: Any) -> Request:
        request = super().make_request(*args, **settings)
        if self._resident is not None:
            request.arguments = args, settings | dict.fromkeys(self._resident.keys() & settings.keys())
        return request

    def enqueue(self, requests: list[Request]) -> None:
        with self._on_every_rank("enqueue", [request.arguments for request in requests]):
            # A rank that ended a request before the others would leave them waiting in a step that it never takes.
            self.ranks.require_same("their new requests", list(map(_terms, requests)))
            alone = [each for each in requests if not each.lockstep]  # Rows in lockstep take the first rank's draws.
            unseeded = [each for each in alone if each.settings.do_sample and each.seed is None]
            for seed, request in enumerate(unseeded, _common_seed(self.ranks, "a new request", bool(unseeded))):
                request.seed = seed
            for request in requests:
                settings = request.settings
                if (criteria := tuple(agreed_criteria(settings.criteria, self.ranks))) != settings.criteria:
                    request.settings = replace(settings, criteria=criteria)
            super().enqueue(requests)

    def step(self) -> Step:
        with self._on_every_rank("step"):
            return super().step()

    def finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        if request in self._queue.live:  # Every rank holds these in the same order.
            with self._on_every_rank("finish", list(self._queue.live).index(request), reason, error and repr(error)):
                super().finish(request, reason, error)

    def follow(self) -> NoReturn:
        """Repeats the leader's calls for ever."""
        while True:
            match self._broadcast(None):
                case ("step",):
                    self.step()
                case "finish", place, reason, error:
                    self.finish(list(self._queue.live)[place], reason, error and MixpassError(error))
                case "enqueue", calls:
                    requests = [self._repeated(*arguments) for arguments in calls]
                    with suppress(RequestError):  # The leader refuses them too.
                        self.enqueue(requests)

    def _repeated(self, args: tuple[Any, ...], settings: dict[str, Any]) -> Request:
        own = self._resident or {}
        return self.make_request(*args, **{name: own.get(name, each) for name, each in settings.items()})

    @contextmanager
    def _on_every_rank(self, *call: Any) -> Iterator[None]:
        if not self._broadcasts:
            yield
            return
        self._broadcasts = False
        try:
            self._broadcast(call)
            yield
        except Exception as error:
            if call[0] == "enqueue" and isinstance(error, RequestError):
                raise
            self._give_up(error)
        finally:
            self._broadcasts = True

    def _broadcast(self, call: Any) -> Any:
        dist.broadcast_object_list(box := [call], self.ranks.members[0], self._channel)
        return box[0]
