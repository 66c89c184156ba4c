"""The engine's public methods, over its queue, its step and its watcher. `docs/engine.md` is its manual."""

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
from mixpass.runtime.routing import Routing
from mixpass.runtime.scoring import TokenSpan, sequence_logits
from mixpass.runtime.step import Step, Stepper
from mixpass.runtime.watcher import ModelWatcher
from mixpass.scheduling.job import MOST_DRAFTS

PATIENCE = 0.002  # seconds between looks at a condition that another thread's steps may meet
FOREVER = -1  # as a lock's timeout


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
        self._steps = Stepper(runner, self.options, self._queue, self._watcher)
        self._stepping = threading.RLock()
        self._stepper: int | None = None  # the thread that is inside `step`

    @property
    def busy(self) -> bool:
        return self._queue.busy

    @property
    def in_callback(self) -> bool:
        """Whether a step of this engine is among the current thread's callers."""
        return self._stepper == threading.get_ident()

    @property
    def stats(self) -> Stats:
        return self._queue.update_stats()

    def submit(self, token_ids: Any = None, generation_config: Any = None, **settings: Any) -> Request:
        """Queue a prompt. `settings` are `GenerationConfig` fields and the keywords of `make_request`."""
        if self._queue.live:
            self._watcher.refuse_another_model()
        elif self._watcher.guards_fail():
            self.refresh()
        else:
            self._watcher.start_call()
        request = self.make_request(token_ids, generation_config, **settings)
        self.enqueue([request])
        return request

    def make_request(self, *args: Any, **settings: Any) -> Request:
        """A checked request from the arguments of `submit`, for `enqueue`."""
        return make_request(self, *args, **settings)

    def step(self) -> Step:
        """Run one batch. If this raises, no page stays held, and every request resumes on the next call."""
        if self.in_callback:
            raise MixpassError("a callback cannot run the engine that is calling it")
        grad_enabled = torch.is_grad_enabled()
        with self._stepping:
            try:
                self._stepper = threading.get_ident()
                idle = not self._queue.live
                with torch.no_grad():
                    step = self._steps.step()
                self._watcher.end_call()
                if idle:
                    self._capture_a_graph()
                return step
            except BaseException:
                torch.set_grad_enabled(grad_enabled)  # An interrupt may have come inside `no_grad` itself.
                self._queue.restart()
                self._watcher.start_call()
                raise
            finally:
                self._stepper = None

    def run_until(self, done: Callable[[], bool]) -> None:
        """Step until `done()`, taking turns with any other thread that steps."""
        while not done():
            steps = self._queue.stats.steps
            self._unless_another_steps(lambda: self._step_towards(done), PATIENCE)
            if self._queue.stats.steps == steps and not done():
                time.sleep(PATIENCE)  # Only another thread can meet the condition now.

    def _step_towards(self, done: Callable[[], bool]) -> None:
        if not done() and self.step() == Step() and self.stats.waiting_requests and not done():
            groups = self._queue.lockstep_groups()
            if groups and all(group.column_untaken and group.thread == threading.get_ident() for group in groups):
                raise MixpassError(
                    "a callback cannot generate while the call that it belongs to fills the engine: raise "
                    "max_running_requests or max_cache_tokens, or use the uncompiled model there"
                )

    def release_cache(self) -> None:
        """Give the cache's memory back until the next step. Live requests are then computed again."""
        with self._stepping:
            self._watcher.allow_any_change()
            self._queue.restart()
            self.runner.release()
            self._steps.release()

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
        if not self.in_callback:
            self._watcher.refuse_another_model()
            self._watcher.start_call()
            # The next step would do this, but a request is checked against the vocabulary and the cache before that.
            # If another thread is taking up a change, no request may be queued under the old version meanwhile.
            changed = not self._queue.live and self._watcher.guards_fail()
            self._unless_another_steps(self._watcher.follow_model, FOREVER if changed else 0)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Puts off the checksum that follows a call's last token, until the caller has handed that token on."""
        with self._watcher.call_held_open():
            yield
        self._end_call()
        while self.use_idle_time():
            pass

    def use_idle_time(self) -> bool:
        """If no request is live, captures one CUDA graph that steps have done without. Returns whether it did."""
        captured = []
        if not self.in_callback:
            self._unless_another_steps(lambda: captured.append(self._capture_a_graph()))
        return any(captured)

    def _capture_a_graph(self) -> bool:
        return not self._queue.live and self.runner.capture_missed_graph()

    def logits(self, input_ids: torch.Tensor, spans: list[TokenSpan], kept: int, length: int | None) -> torch.Tensor:
        """The logits of whole sequences, on a cache of their own. `sequence_logits` explains the arguments."""
        self.refresh()
        return sequence_logits(self.runner, input_ids, spans, kept, length)

    def in_segments(self, tokens: Any) -> Any:
        """The model for a call that transformers runs on these tokens, so that its recurrent layers stay small."""
        return with_segments(self.model, self.recurrent, tokens)

    def fits(self, requests: list[Request]) -> bool:
        return self._queue.fits(requests)

    def drafter(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None:
        drafter = self._steps.drafters.make(config, prompt, max_length, **assistant)
        budget = self.options.batch_max_tokens or self.batch_max_tokens
        if drafter and drafter.width > MOST_DRAFTS and not self.runner.rewindable:
            raise RequestError(
                f"a model with windows or recurrent layers takes at most {MOST_DRAFTS} drafts, not {drafter.width}"
            )
        if drafter and 1 + drafter.width > budget:
            raise RequestError(f"a token and its {drafter.width} drafts do not fit batch_max_tokens ({budget})")
        return drafter

    def new_routing(self) -> Routing:
        return Routing(self.runner.program)

    def enqueue(self, requests: list[Request]) -> None:
        """Queue all of these, next to each other, or none of them."""
        self._queue.add(requests)

    def finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        self._queue.end(request, reason, error)
        self._queue.flush_streamers()
        self._end_call()

    def _end_call(self) -> None:
        if self._watcher.owes_checksum and not self.in_callback:
            self._unless_another_steps(self._watcher.end_call)

    def _unless_another_steps(self, action: Callable[[], Any], patience: float = 0) -> None:
        try:  # The lock is taken inside it, since an interrupt can come just as `acquire` returns.
            if self._stepping.acquire(timeout=patience):
                action()
        finally:
            try:  # noqa: SIM105, as an interrupt could come inside `suppress`
                self._stepping.release()
            except RuntimeError:  # Another thread holds it.
                pass
