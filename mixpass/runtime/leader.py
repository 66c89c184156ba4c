"""A sharded engine that only the first rank calls. The other ranks repeat those calls, as they are told them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from mixpass.errors import MixpassError, RequestError
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.request import Request
from mixpass.runtime.sharded import ShardedEngine
from mixpass.runtime.step import Step

FOREVER = timedelta(days=3650)  # An idle server gives no orders.


class LedEngine(ShardedEngine):
    """On the first rank, one thread may `enqueue`, `step` and `finish`. The others call `follow`.

    `resident` are the settings that each rank has its own copy of, such as the tokenizer. They are sent by name.
    After a fault the ranks may be anywhere in a step, so `give_up` must end the process.
    """

    def __init__(self, runner: Runner, resident: dict[str, Any], give_up: Callable[[Exception], NoReturn]) -> None:
        super().__init__(runner)
        self._resident, self._give_up = resident, give_up
        self._orders: Any = dist.new_group(list(self.ranks.members), FOREVER, "gloo")
        self._in_order = False  # What an order does in its turn, every rank does by itself.

    def make_request(self, *args: Any, **settings: Any) -> Request:
        request = super().make_request(*args, **settings)
        request.arguments = args, settings | dict.fromkeys(self._resident.keys() & settings.keys())
        return request

    def enqueue(self, requests: list[Request]) -> None:
        with self._ordered("enqueue", [request.arguments for request in requests]):
            super().enqueue(requests)

    def step(self) -> Step:
        with self._ordered("step"):
            return super().step()

    def finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        if request in self._queue.live:  # Every rank holds these in the same order.
            with self._ordered("finish", list(self._queue.live).index(request), reason, error and repr(error)):
                super().finish(request, reason, error)

    def follow(self) -> NoReturn:
        self._in_order = True
        while True:
            match self._broadcast(None):
                case ("step",):
                    self.step()
                case "finish", place, reason, error:
                    self.finish(list(self._queue.live)[place], reason, error and MixpassError(error))
                case "enqueue", calls:
                    requests = [self._repeated(*arguments) for arguments in calls]
                    with suppress(RequestError):  # The first rank refuses them too.
                        self.enqueue(requests)

    def _repeated(self, args: tuple[Any, ...], settings: dict[str, Any]) -> Request:
        return self.make_request(*args, **{name: self._resident.get(name, each) for name, each in settings.items()})

    @contextmanager
    def _ordered(self, *order: Any) -> Iterator[None]:
        if self._in_order:
            yield
            return
        self._in_order = True
        try:
            self._broadcast(order)
            yield
        except Exception as error:
            if order[0] == "enqueue" and isinstance(error, RequestError):
                raise
            self._give_up(error)
        finally:
            self._in_order = False

    def _broadcast(self, order: Any) -> Any:
        dist.broadcast_object_list(box := [order], self.ranks.members[0], self._orders)
        return box[0]
