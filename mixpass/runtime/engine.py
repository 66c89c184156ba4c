"""The engine's public face, over its queue, its step and its watcher. `docs/engine.md` is its manual."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from mixpass.config import Options
from mixpass.errors import MixpassError, RequestError
from mixpass.hf.recurrent import with_segments
from mixpass.runtime.drafting import Drafter
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.intake import make_request
from mixpass.runtime.queue import RequestQueue, Stats
from mixpass.runtime.request import Request
from mixpass.runtime.scoring import TokenSpan, sequence_logits
from mixpass.runtime.step import Step, run_step
from mixpass.runtime.watcher import ModelWatcher
from mixpass.scheduling.job import MOST_DRAFTS

PATIENCE = 0.002  # seconds between looks at a condition that another thread's steps may meet


def _of_runner(name: str) -> Any:
    return property(attrgetter(f"runner.{name}"))


class Engine:
    """Any thread may call any method. Only one steps at a time: the one that holds `_stepping`."""

    model, device, ranks, vocab_size = map(_of_runner, ["model", "device", "ranks", "vocab_size"])
    batch_max_tokens, takes_embeddings = map(_of_runner, ["batch_max_tokens", "takes_embeddings"])
    recurrent, counts_places = map(_of_runner, ["program.recurrent", "program.counts_places"])

    def __init__(self, runner: Runner, options: Options | None = None) -> None:
        self.runner, self.options = runner, options or runner.options
        self._queue = RequestQueue(runner, self.options)
        self._watcher = ModelWatcher(runner, self.options, self._queue)
        self._stepping = threading.RLock()

    @property
    def busy(self) -> bool:
        return bool(self._queue.live)

    @property
    def stats(self) -> Stats:
        return self._queue.update_stats()

    def submit(self, token_ids: Any = None, generation_config: Any = None, **settings: Any) -> Request:
        """Queue a prompt. `settings` are `GenerationConfig` fields and the keywords of `make_request`."""
        if not self.busy:
            if self._watcher.outline_changed:
                self.refresh()
            self._watcher.start_call()
        request = self.make_request(token_ids, generation_config, **settings)
        self.enqueue([request])
        return request

    def make_request(self, *args: Any, **settings: Any) -> Request:
        """A checked request from the arguments of `submit`, for `enqueue`."""
        return make_request(self, *args, **settings)

    def step(self) -> Step:
        """Run one batch. If this raises, no page stays held, and every request resumes on the next call."""
        with self._stepping, torch.no_grad():
            if self._queue.updated is not None:
                raise MixpassError("a callback cannot run the engine that is calling it")
            try:
                self._queue.updated = {}
                with self._restart_on_fault():
                    step = run_step(self.runner, self._queue, self._watcher) if self.busy else Step()
                    self._end_call()
                    return step
            finally:
                self._queue.updated = None
                self._queue.update_stats()

    def run_until(self, done: Callable[[], bool]) -> None:
        """Step until `done()`, taking turns with any other thread that steps."""
        while not done():
            if self._stepping.acquire(timeout=PATIENCE):
                try:
                    steps = self._queue.stats.steps
                    if not done():
                        self.step()
                    stalled = self._queue.stats.steps == steps and not done()
                    if stalled and self._queue.waits_for_this_thread():
                        raise MixpassError(
                            "a callback cannot generate while the call that it belongs to fills the engine: raise "
                            "max_running_requests or max_cache_tokens, or use the uncompiled model there"
                        )
                finally:
                    self._stepping.release()
                if stalled:
                    time.sleep(PATIENCE)  # every running request waits for another thread's `feed`

    def release_cache(self) -> None:
        """Give the cache's memory back until the next step. Live requests are then computed again."""
        with self._stepping:
            self._watcher.unchecked = True
            self._queue.restart()
            self.runner.release()
            self._watcher.drafters.release()

    def limit_memory(self, share: float) -> None:
        """From now on, a cache of the default size takes at most this share of the free memory."""
        if share != self.runner.memory_share:
            with self._stepping:
                self.runner.limit_memory(share)
                self.release_cache()

    def reset_prefix_cache(self) -> None:
        """Forget every cached page, and keep the memory. Live requests are then computed again."""
        with self._stepping:
            self._queue.restart()

    def refresh(self) -> None:
        """Take up changes to the model. `generate` does so on every call, and the engine on leaving idle."""
        self._watcher.start_call()
        # The next step would do this, but a request is checked against the vocabulary and the cache before that.
        if self._queue.updated is None:
            self._unless_another_steps(self._watcher.follow_model)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Puts off the checksum that follows a call's last token, until the caller has handed that token on."""
        with self._watcher.call_held_open():
            yield
        self._end_call()

    def logits(self, input_ids: torch.Tensor, spans: list[TokenSpan], kept: int, length: int | None) -> torch.Tensor:
        """Those of whole sequences, on a cache of their own. `sequence_logits` explains the arguments."""
        self.refresh()
        return sequence_logits(self.runner, input_ids, spans, kept, length)

    def in_segments(self, tokens: Any) -> Any:
        """The model for a call that transformers runs on these tokens, so that its recurrent layers stay small."""
        return with_segments(self.model, self.recurrent, tokens)

    def fits(self, requests: list[Request]) -> bool:
        return self._queue.scheduler.fits(requests)

    def drafter(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None:
        drafter = self._watcher.drafters.make(config, prompt, max_length, **assistant)
        budget = self._queue.scheduler.limits.batch_max_tokens
        if drafter and drafter.width > MOST_DRAFTS and not self.runner.rewindable:
            raise RequestError(
                f"a model with windows or recurrent layers takes at most {MOST_DRAFTS} drafts, not {drafter.width}"
            )
        if drafter and 1 + drafter.width > budget:
            raise RequestError(f"a token and its {drafter.width} drafts do not fit batch_max_tokens ({budget})")
        return drafter

    def enqueue(self, requests: list[Request]) -> None:
        """Queue all of these, next to each other, or none of them."""
        for request in requests:
            if not self.fits([request]):
                raise self._queue.too_long(request)
        with self._queue.lock, self._restart_on_fault():
            for request in requests:
                self._queue.add(request)

    def feed(self, request: Request, token: int) -> None:
        """Continue a request that has no settings of its own with the token chosen from its `next_logits()`."""
        with self._queue.lock:
            self._queue.append(request, token)
            if not request.parked:
                request.held_logits = {}
        self._end_call()

    def finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        with self._queue.lock, self._restart_on_fault():
            self._queue.end(request, reason, error)
        self._queue.flush_streamers()
        self._end_call()

    def _end_call(self) -> None:
        if self._watcher.owes_checksum:
            self._unless_another_steps(self._watcher.end_call)

    def _unless_another_steps(self, action: Callable[[], None]) -> None:
        if self._stepping.acquire(blocking=False):
            try:
                action()
            finally:
                self._stepping.release()

    @contextmanager
    def _restart_on_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._queue.restart()
            self._watcher.start_call()
            raise
