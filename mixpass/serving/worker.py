"""Steps the engine in one thread for calls that arrive on an event loop in another."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from weakref import WeakSet

from mixpass.chat.choice import Choice, Delta
from mixpass.errors import RequestError
from mixpass.runtime.engine import Engine
from mixpass.runtime.request import Request
from mixpass.serving.errors import ApiError
from mixpass.serving.metrics import ServerMetrics

IDLE_SECONDS = 0.5  # between two trials of an engine that has failed
log = logging.getLogger(__name__)


@dataclass(eq=False)
class ApiCall:
    choices: list[Choice]
    arrival: float
    stream: bool
    inbox: asyncio.Queue[Delta | ApiError] = field(default_factory=asyncio.Queue)

    def __post_init__(self) -> None:
        self.unfinished = len(self.choices)

    async def next_delta(self) -> Delta:
        """A call that does not stream gets one for each choice. Cancelling the wait loses none."""
        if not self.inbox.empty():
            await asyncio.sleep(0)  # `get` would not yield, and a backlog would be written to a closed socket
        delta = await self.inbox.get()
        if isinstance(delta, ApiError):
            raise delta
        if delta.finish_reason == "error":
            error = delta.choice.error
            if isinstance(error, RequestError):
                raise ApiError(str(error))
            raise ApiError(f"generation failed: {error!r}", status=500)
        if delta.finish_reason == "cancelled":
            raise ApiError("the client hung up", status=499)
        self.unfinished -= delta.finish_reason is not None
        return delta


class Worker:
    """`start` and `cancel` run on the event loop. They only queue tasks, so the loop never waits for the engine."""

    def __init__(self, engine: Engine, metrics: ServerMetrics) -> None:
        self.unfinished = 0  # choices whose reply is not yet sent; the event loop keeps this count
        self.fault: str | None = None  # of the last step, if it raised
        self._engine, self._metrics = engine, metrics
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._live: dict[Request, tuple[ApiCall, Choice]] = {}
        self._outbox: list[tuple[ApiCall, Delta]] = []
        self._calls: WeakSet[ApiCall] = WeakSet()
        self._lost: str | None = None

    def start(self, call: ApiCall) -> None:
        self._event_loop = asyncio.get_running_loop()
        if self._lost:
            raise ApiError(self._lost, status=503)
        self._calls.add(call)
        self.unfinished += len(call.choices)
        self._tasks.put(partial(self._admit, call))

    def cancel(self, call: ApiCall) -> None:
        """Call it once for each call, when its reply has been sent or its client has left."""
        self.unfinished -= len(call.choices)
        self._tasks.put(partial(self._abort, call.choices, "cancelled"))

    def fail(self, cause: str) -> None:
        """Ends every call with an error. Any thread may call it, even while the engine's thread is stuck."""
        self._lost = message = f"the server is stopping: {cause}"

        def tell() -> None:
            for call in self._calls:
                call.inbox.put_nowait(ApiError(message, status=503))

        with suppress(AttributeError, RuntimeError):  # There has been no call, or the loop has closed.
            self._event_loop.call_soon_threadsafe(tell)

    def smoke_test(self) -> None:
        """Runs a prefill and a decode, and raises their error if they fail."""
        request = self._engine.make_request([0], max_new_tokens=2, max_length=None, stop_strings=None)
        self._engine.enqueue([request])
        try:
            list(request.stream())
        finally:
            request.cancel()

    def run(self, serving: Callable[[], bool]) -> None:
        while serving():
            try:
                self._iterate()
            except Exception as error:
                if self.fault != repr(error):
                    log.exception("A step failed")
                self.fault = repr(error)
                self._metrics.failed_steps.inc()
                # The engine found no request at fault. The running ones end, since their step would fail again.
                suspects = list(self._live.values())[: self._engine.options.max_running_requests]
                self._abort([choice for _, choice in suspects], "error", error)
            if self._outbox:
                with suppress(RuntimeError):  # the loop has closed, so these clients are gone
                    self._event_loop.call_soon_threadsafe(self._deliver, self._outbox)
                self._outbox = []

    def _iterate(self) -> None:
        if not self._live:
            try:
                task = self._tasks.get(timeout=IDLE_SECONDS)
            except Empty:
                if not self.fault:
                    self._engine.use_idle_time()
            else:
                task()
        for _ in range(self._tasks.qsize()):
            self._tasks.get()()
        if self._live:
            for request in self._engine.step().requests:
                if request in self._live:
                    self._report(*self._live[request])
        elif self.fault:
            self.smoke_test()  # a load balancer sends no call to a server that reports a fault
        self.fault = None

    def _admit(self, call: ApiCall) -> None:
        self._live |= {choice.request: (call, choice) for choice in call.choices}
        try:
            self._engine.enqueue([choice.request for choice in call.choices])
        except RequestError as error:
            self._abort(call.choices, "error", error)

    def _abort(self, choices: list[Choice], reason: str, error: Exception | None = None) -> None:
        for choice in choices:
            if choice.request in self._live:
                choice.end(reason, error)
                self._report(*self._live[choice.request])

    def _report(self, call: ApiCall, choice: Choice) -> None:
        seen = len(choice.offsets)
        if not choice.finish_reason:
            choice.read()
        if choice.finish_reason:
            del self._live[choice.request]
        if choice.finish_reason or call.stream:
            self._outbox.append((call, choice.take()))
        self._metrics.observe(choice, seen, call.arrival)

    def _deliver(self, deltas: list[tuple[ApiCall, Delta]]) -> None:
        for call, delta in deltas:
            call.inbox.put_nowait(delta)
