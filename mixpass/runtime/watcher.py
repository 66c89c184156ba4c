"""Keeps the runner and the cached pages at the model's version.

A *call* lasts from when the engine leaves idle, or `generate` begins, until no request is live. Between two calls the
weights may be written through `.data`, which only a checksum shows.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mixpass.config import Options
from mixpass.errors import MixpassError, RequestError
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.queue import RequestQueue

CHANGED = "the model's adapters, modules, hooks or attributes changed"


class ModelWatcher:
    """The methods that look at the model or take a checksum are for the thread that may step."""

    def __init__(self, runner: Runner, options: Options, queue: RequestQueue) -> None:
        self._runner, self._options, self._queue = runner, options, queue
        # What the cached pages were made under. Each compilation allocates a new cache.
        self._version, self._compilations = runner.version, runner.compilations
        self._checksum: list[list[int]] | None = None  # None if it is not known
        self._look_due, self._checksum_due, self._any_change_allowed = True, False, False
        self._open_calls: set[object] = set()
        self._lock = threading.Lock()  # over the start and the end of a call

    def guards_fail(self) -> bool:
        holds = self._version is self._runner.version and self._version.guards.hold()
        return self._runner.ranks.any("the start of a step", not holds)

    def before_step(self) -> None:
        if self._look_due or self.guards_fail():
            self.follow_model()

    def follow_model(self) -> None:
        """Running requests go on under new weights. But no answer is begun by one adapter and ended by another."""
        runner, self._look_due = self._runner, True
        if (begun := [each for each in list(self._queue.live) if each.new_tokens]) and self._structure_changed():
            for request in begun:
                self._queue.end(request, "error", MixpassError(f"{CHANGED} in the middle of this answer"))
        runner.refresh()
        changed = (runner.version, runner.compilations) != (self._version, self._compilations)
        if runner.ranks.any("the model's version", changed):
            self._queue.restart()
            self._checksum = None
        self._version, self._compilations = runner.version, runner.compilations
        self._look_due = self._any_change_allowed = False

    def refuse_another_model(self) -> None:
        """The requests of a step share one program, so new work cannot join those that were made for another."""
        if self._queue.live and self._structure_changed():
            raise RequestError(
                f"{CHANGED} while requests are unfinished. Undo the change until they finish, or cancel them, or call "
                "engine.release_cache() to go on with them under the changed model"
            )

    def allow_any_change(self) -> None:
        self._look_due, self._any_change_allowed = True, bool(self._queue.live)

    def _structure_changed(self) -> bool:
        version, runner = self._version, self._runner
        same = self._any_change_allowed or version.guards.hold() or runner.read_version().structure == version.structure
        return runner.ranks.any("a change to the model", not same)

    def start_call(self) -> None:
        with self._lock:
            self._look_due, self._checksum_due = True, not self._options.assume_frozen_weights
            self._queue.start_call()
            if not self._queue.caches_pages:
                self._checksum = None

    @contextmanager
    def call_held_open(self) -> Iterator[None]:
        call = object()
        try:
            self._open_calls.add(call)
            yield
        except BaseException:
            self._checksum = None
            raise
        finally:
            self._open_calls.discard(call)

    def accepts_reused_pages(self) -> bool:
        """Ask after scheduling. False means that the pages were stale and are dropped, so the plan is void."""
        if not (self._checksum_due and self._queue.reused_old_pages):
            return True
        self._checksum_due = False
        return self._validate_cache()

    @property
    def owes_checksum(self) -> bool:
        """A call that reused nothing has taken no checksum. A later call needs one to trust this call's pages."""
        return self._checksum_due and not (self._queue.live or self._open_calls)

    def end_call(self) -> None:
        with self._lock:  # Another thread may have begun the next call meanwhile.
            if not self.owes_checksum:
                return
            self._checksum_due = False
        if self._queue.caches_pages:
            self._validate_cache()

    def _validate_cache(self) -> bool:
        earlier, self._checksum = self._checksum, None
        all_new = earlier is None and not self._queue.caches_old_pages()
        checksum = self._version.checksum(self._runner.backend)
        if stale := self._runner.ranks.any("the weights' checksum", not all_new and checksum != earlier):
            self._queue.restart()
        self._checksum = checksum
        return not stale
