"""Notices changes to the model, so that no step runs an outdated program or reuses an outdated page.

A *call* lasts from when the engine leaves idle, or `generate` begins, until no request is live. Between two calls the
weights may be written through `.data`, which only a checksum shows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mixpass.config import Options
from mixpass.hf.model import embedding_shape
from mixpass.runtime.checksum import weights_checksum
from mixpass.runtime.drafting import Drafters
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.queue import RequestQueue


def _outline(model: Any) -> tuple[Any, ...]:
    """What `submit` checks a request against. The first step looks at everything else."""
    return embedding_shape(model), model.dtype, model.device


class ModelWatcher:
    def __init__(self, runner: Runner, options: Options, queue: RequestQueue) -> None:
        self._runner, self._options, self._queue = runner, options, queue
        self.drafters = Drafters(runner)
        self.unchecked = True  # whether the next step must look at the model first
        self._writes, self._outline = runner.weight_writes(), _outline(runner.model)
        self._checksum: list[int] | None = None  # of the weights that made the cached pages, if that is known
        self._checksum_due, self._open_calls = False, 0

    @property
    def outline_changed(self) -> bool:
        return _outline(self._runner.model) != self._outline

    def before_step(self) -> None:
        if self.unchecked or self._writes != self._runner.weight_writes():
            self.follow_model()

    def follow_model(self) -> None:
        self.unchecked = False
        recompiled = self._runner.refresh()
        if self.outline_changed:  # The draft models outlast other changes, such as a switch of adapters.
            self.drafters = Drafters(self._runner)
        writes, self._outline = self._runner.weight_writes(), _outline(self._runner.model)
        if recompiled or writes != self._writes:
            self._queue.restart()
            self._writes, self._checksum = writes, None

    def start_call(self) -> None:
        with self._queue.lock:
            self.unchecked, self._checksum_due = True, not self._options.assume_frozen_weights
            self._queue.scheduler.pool.start_call()
            if not self._queue.scheduler.pool.key_of:
                self._checksum = None

    @contextmanager
    def call_held_open(self) -> Iterator[None]:
        with self._queue.lock:
            self._open_calls += 1
        try:
            yield
        except BaseException:
            self._checksum = None
            raise
        finally:
            with self._queue.lock:
                self._open_calls -= 1

    def accepts_reused_pages(self) -> bool:
        """Ask after scheduling. False means that the pages were stale and are dropped, so the plan is void."""
        if not (self._checksum_due and self._queue.scheduler.pool.reused_older):
            return True
        self._checksum_due = False
        return self._validate_cache()

    @property
    def owes_checksum(self) -> bool:
        """A call that reused nothing has taken no checksum. A later call needs one to trust this call's pages."""
        return self._checksum_due and not (self._queue.live or self._open_calls)

    def end_call(self) -> None:
        with self._queue.lock:  # Another thread may have begun the next call meanwhile.
            self._checksum_due = bool(self._queue.live)
        if not self._checksum_due and self._queue.scheduler.pool.key_of:
            self._validate_cache()

    def _validate_cache(self) -> bool:
        pool, earlier, self._checksum = self._queue.scheduler.pool, self._checksum, None
        all_new = earlier is None and pool.recent.issuperset(pool.key_of)
        checksum = weights_checksum(self._runner.model, self._runner.backend)
        if not (valid := all_new or checksum == earlier):
            self._queue.restart()
        self._checksum = checksum
        return valid
