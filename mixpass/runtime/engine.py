"""The loop: schedule, run, sample. `docs/engine.md` is its manual."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from mixpass.config import Options
from mixpass.errors import MixpassError, RequestError
from mixpass.hf.model import embedding_shape
from mixpass.runtime.checksum import weights_checksum
from mixpass.runtime.drafting import Drafter, Drafters
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.intake import make_request
from mixpass.runtime.outcome import record
from mixpass.runtime.packing import logits_to_hold, pack, rows_to_sample, show_hidden_states
from mixpass.runtime.request import Request
from mixpass.runtime.sampler import sample
from mixpass.scheduling.scheduler import Limits, Plan, Scheduler

if TYPE_CHECKING:
    from mixpass.runtime.execution.runner import Runner

PATIENCE = 0.002  # seconds between looks at a condition that another thread's steps may meet
LARGE_BATCH = 128  # requests: so many make enough objects in a step to set off Python's collector
CPU_SPARE_BYTES = 1 << 30  # that cached prefixes may add to a CPU's resident memory, unless the cache's size is given


@dataclass(frozen=True)
class Step:
    prefill_tokens: int = 0
    decode_tokens: int = 0  # draft tokens included
    requests: list[Request] = field(default_factory=list)  # those that gained tokens or ended in this step


@dataclass
class Stats:
    steps: int = 0
    mixed_steps: int = 0
    forced_prefills: int = 0
    preemptions: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    dequantized_tokens: int = 0
    prefix_hit_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    compilations: int = 0
    used_pages: int = 0
    total_pages: int = 0
    running_requests: int = 0
    waiting_requests: int = 0
    cache_bytes_per_token: int = 0


class Engine:
    """Any thread may call any method.

    `_stepping` is held through a step and `_state` only while the books change, so `submit` and `cancel` do not wait
    for the model. `_live` and each request's ids are the truth: after an interrupt the rest is rebuilt from them.
    """

    def __init__(self, runner: "Runner", options: Options | None = None) -> None:
        self.runner = runner
        self.options = options or runner.options
        self._scheduler = Scheduler[Request](self._limits())
        self._drafters = Drafters(runner.model)
        self._live: dict[Request, None] = {}
        self._updated: dict[Request, None] = {}
        self._unstreamed: dict[Request, None] = {}
        self._stats = Stats()
        self._checksum: list[int] | None = None  # of the weights that made the cached pages, if that is known
        self._checksum_due, self._open_calls = False, 0
        self._writes, self._outline = runner.weight_writes(), _outline(runner.model)
        self._model_unchecked = True  # whether the next step must look at the model first
        self._in_step = False
        self._stepping, self._state, self._streaming = threading.RLock(), threading.RLock(), threading.RLock()

    @property
    def busy(self) -> bool:
        return bool(self._live)

    @property
    def stats(self) -> Stats:
        self._read_gauges()
        return self._stats

    def submit(self, token_ids: Any = None, generation_config: Any = None, **settings: Any) -> Request:
        """Queue a prompt. `settings` are `GenerationConfig` fields and the keywords of `make_request`."""
        if not self.busy:
            if _outline(self.runner.model) != self._outline:
                self.refresh()
            self._start_call()
        request = make_request(self, token_ids, generation_config, **settings)
        self.enqueue([request])
        return request

    def step(self) -> Step:
        """Run one batch. If this raises, no page stays held, and every request resumes on the next call."""
        with self._stepping, torch.no_grad():
            if self._in_step:
                raise MixpassError("a callback cannot run the engine that is calling it")
            try:
                self._in_step = True
                with self._restart_on_fault():
                    step = self._step() if self._live else Step()
                    self._end_call()
                    return step
            finally:
                self._in_step = False
                self._read_gauges()

    def run_until(self, done: Callable[[], bool]) -> None:
        """Step until `done()`, taking turns with any other thread that steps."""
        while not done():
            if self._stepping.acquire(timeout=PATIENCE):
                try:
                    steps = self._stats.steps
                    if not done():
                        self.step()
                    stalled = self._stats.steps == steps and not done()
                    if stalled and self._waits_for_this_thread():
                        raise MixpassError(
                            "a callback cannot generate while the call that it belongs to fills the engine: raise "
                            "max_running_requests or max_cache_tokens, or use the uncompiled model there"
                        )
                finally:
                    self._stepping.release()
                if stalled:
                    time.sleep(PATIENCE)  # every running request waits for another thread's `feed`

    def _waits_for_this_thread(self) -> bool:
        with self._state:
            running = self._scheduler.running
            return bool(running) and all(each.parked and each.thread == threading.get_ident() for each in running)

    def release_cache(self) -> None:
        """Give the cache's memory back until the next step. Live requests are then computed again."""
        with self._stepping:
            self._model_unchecked = True
            self._restart()
            self.runner.release()

    def reset_prefix_cache(self) -> None:
        """Forget every cached page, and keep the memory. Live requests are then computed again."""
        with self._stepping:
            self._restart()

    def refresh(self) -> None:
        """Take up changes to the model. `generate` does so on every call, and the engine on leaving idle."""
        self._start_call()
        # The next step would do this, but a request is checked against the vocabulary and the cache before that.
        if self._stepping.acquire(blocking=False):
            try:
                if not self._in_step:
                    self._follow_model()
            finally:
                self._stepping.release()

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Puts off the checksum that follows a call's last token, until the caller has handed that token on."""
        with self._state:
            self._open_calls += 1
        try:
            yield
        except BaseException:
            self._checksum = None
            raise
        finally:
            with self._state:
                self._open_calls -= 1
        self._end_call()

    def fits(self, requests: list[Request]) -> bool:
        return self._scheduler.fits(requests)

    def drafter(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None:
        drafter = self._drafters.make(config, prompt, max_length, **assistant)
        budget = self._scheduler.limits.batch_max_tokens
        if drafter and not self.runner.rewindable:
            raise RequestError(
                "this model cannot decode speculatively: it keeps state outside the cache pages (a window, a "
                "compressor or a recurrent layer) that cannot be rolled back when a draft is rejected"
            )
        if drafter and 1 + drafter.width > budget:
            raise RequestError(f"a token and its {drafter.width} drafts do not fit batch_max_tokens ({budget})")
        return drafter

    def enqueue(self, requests: list[Request]) -> None:
        """Queue all of these, next to each other, or none of them."""
        for request in requests:
            if not self.fits([request]):
                raise self._too_long(request)
        with self._state, self._restart_on_fault():
            for request in requests:
                self._salt(request)
                self._live[request] = None
                self._scheduler.add(request)

    def feed(self, request: Request, token: int) -> None:
        """Continue a request that has no settings of its own with the token chosen from its `next_logits()`."""
        with self._state:
            self._append(request, token)
            if not request.parked:
                request.held_logits = {}
        self._end_call()

    def finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        with self._state, self._restart_on_fault():
            self._end(request, reason, error)
        self._stream()
        self._end_call()

    def _step(self) -> Step:
        self._updated = {}
        if self._model_unchecked or self._writes != self.runner.weight_writes():
            self._follow_model()
        self._draft()
        # A step's rows live long enough to pass for old objects, so Python would soon go through its whole heap, which
        # with torch loaded stalls every request for a third of a second. They die with the step, by reference count.
        with collector_paused(len(self._scheduler.running) >= LARGE_BATCH):
            prefill_tokens, decode_tokens = self._run_batch()
        self._stream()
        return Step(prefill_tokens, decode_tokens, list(self._updated))

    def _run_batch(self) -> tuple[int, int]:
        with self._state:
            hits, plan = self._scheduler.prefix_hit_tokens, self._scheduler.schedule()
            chunks = pack(plan)
            prefill_tokens = sum(size for _, size in plan.prefills)
            decode_tokens = len(plan.decodes) + sum(len(request.drafts) for request in plan.decodes if request.drafts)
        if self._checksum_due and self._scheduler.pool.reused_older:
            self._checksum_due = False
            if not self._vouch_for_cache():
                self._scheduler.prefix_hit_tokens = hits
                return self._run_batch()
        if chunks:
            logits, dequantized = self.runner.run(Batch(list(chunks.values()), len(plan.decodes)))
            show_hidden_states(chunks, self.runner.hidden_states)
            self._conclude(plan, chunks, logits)
            stats = self._stats
            stats.steps += 1
            stats.mixed_steps += bool(prefill_tokens and decode_tokens)
            stats.prefill_tokens += prefill_tokens
            stats.decode_tokens += decode_tokens
            stats.draft_tokens += decode_tokens - len(plan.decodes)
            stats.dequantized_tokens += dequantized
        return prefill_tokens, decode_tokens

    def _conclude(self, plan: Plan[Request], chunks: dict[Request, Chunk], logits: torch.Tensor) -> None:
        held = logits_to_hold(chunks, logits)
        rows, logits = rows_to_sample(chunks, logits)
        draws = sample(logits, rows) if rows else None

        with self._state:
            self._scheduler.advance(plan)
            for request, by_length in held.items():
                if request.parked:
                    request.held_logits = by_length
            if draws is None:
                return
            now = time.perf_counter()
            for index, row in enumerate(rows):
                request, length = row.request, row.length
                in_prompt = length < request.prompt_length
                if request.finish_reason or not (in_prompt or request.computed == length):
                    continue  # it ended meanwhile, or this row follows a rejected draft
                try:
                    reason = record(row, index, draws, logits, now)
                except Exception as error:
                    self._end(request, "error", error)
                    continue
                if not in_prompt and not request.finish_reason:
                    self._append(request, draws.tokens[index], reason)

    def _append(self, request: Request, token: int, reason: str | None = None) -> None:
        if request.append(token):
            self._stats.accepted_draft_tokens += 1
        if request.num_prompt_logprobs is not None:
            self._salt(request)
        self._note(request)
        if reason := reason or request.natural_end():
            self._end(request, reason)

    def _end(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        if request in self._live:
            self._scheduler.remove(request, tainted=error is not None)
            self._note(request)
            request.error, request.finish_reason = error, reason
            del self._live[request]
            request.drafter, request.held_logits = None, {}
            self._read_gauges()

    def _note(self, request: Request) -> None:
        if self._in_step:
            self._updated[request] = None
        if request.streamer is not None:
            self._unstreamed[request] = None

    def _draft(self) -> None:
        budget = self._scheduler.limits.batch_max_tokens
        for request in [request for request in list(self._scheduler.decoding) if request.drafter]:
            length, drafter = len(request.ids), request.drafter
            if drafter and request.computed == length - 1 and request.drafted_at != length:
                request.drafted_at = length
                try:
                    drafts = drafter.propose(request.ids)[: min(budget, request.max_length - length) - 1]
                except Exception as error:
                    self.finish(request, "error", error)
                else:
                    # An assistant's vocabulary may be padded beyond the model's.
                    request.drafts = drafts if max(drafts, default=0) < self.runner.vocab_size else ()

    def _stream(self) -> None:
        while self._unstreamed:
            with self._streaming:
                for request in list(self._unstreamed):
                    self._unstreamed.pop(request, None)
                    try:
                        request.flush_streamer()
                    except Exception as error:
                        with self._state:
                            self._end(request, "error", error)
                            request.error, request.finish_reason = error, "error"

    def _salt(self, request: Request) -> None:
        shares = self.options.enable_prefix_caching and self.runner.rewindable and request.embeddings is None
        request.prefix_salt = (self.runner.rope_regime(request.prompt_length),) if shares else None
        request.skips_prefix = not (request.scores_prompt or (request.drafter and request.drafter.reads_hidden_states))

    def _follow_model(self) -> None:
        self._model_unchecked = False
        if recompiled := self.runner.refresh():
            self._drafters = Drafters(self.runner.model)
        writes, self._outline = self.runner.weight_writes(), _outline(self.runner.model)
        if recompiled or writes != self._writes:
            self._restart()
            self._writes, self._checksum = writes, None

    def _start_call(self) -> None:
        """The weights may have been written through `.data` since the last call, and only a checksum would show it."""
        with self._state:
            self._model_unchecked, self._checksum_due = True, not self.options.assume_frozen_weights
            self._scheduler.pool.start_call()
            if not self._scheduler.pool.key_of:
                self._checksum = None

    def _end_call(self) -> None:
        """A call that reused nothing has taken no checksum yet. A later one will need it, to trust these pages."""
        if not self._checksum_due or self._live or self._open_calls or not self._stepping.acquire(blocking=False):
            return
        try:
            with self._state:  # Another thread may have begun the next call meanwhile.
                self._checksum_due = bool(self._live)
            if not self._checksum_due and self._scheduler.pool.key_of:
                self._vouch_for_cache()
        finally:
            self._stepping.release()

    def _vouch_for_cache(self) -> bool:
        """Takes the call's one checksum. Returns False if it had to drop the cached pages."""
        pool, earlier, self._checksum = self._scheduler.pool, self._checksum, None
        all_new = earlier is None and pool.recent.issuperset(pool.key_of)
        checksum = weights_checksum(self.runner.model, self.runner.backend)
        if not (valid := all_new or checksum == earlier):
            self._restart()
        self._checksum = checksum
        return valid

    @contextmanager
    def _restart_on_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._restart()
            self._start_call()
            raise

    def _restart(self) -> None:
        with self._state:
            self._scheduler.restart(self._limits(), self._live)
            for request in list(self._live):
                self._salt(request)
                if reason := request.finish_reason or request.natural_end():
                    self._end(request, reason, request.error)
                elif not self.fits([request]):
                    self._end(request, "error", self._too_long(request))
            self._read_gauges()

    def _read_gauges(self) -> None:
        stats, scheduler = self._stats, self._scheduler
        stats.forced_prefills, stats.preemptions = scheduler.forced_prefills, scheduler.preemptions
        stats.prefix_hit_tokens = scheduler.prefix_hit_tokens
        stats.used_pages, stats.total_pages = len(scheduler.pool.holders), scheduler.pool.size
        stats.running_requests, stats.waiting_requests = len(scheduler.running), len(scheduler.waiting)
        stats.compilations, stats.cache_bytes_per_token = self.runner.compilations, self.runner.cache_bytes_per_token

    def _limits(self) -> Limits:
        options, pages, spare = self.options, self.runner.num_pages, None
        if options.max_cache_tokens is not None:
            pages = min(pages, options.max_cache_tokens // options.page_size)
        elif self.runner.device.type == "cpu":
            spare = CPU_SPARE_BYTES // max(1, self.runner.cache_bytes_per_token * options.page_size)
        return Limits(
            batch_max_tokens=options.batch_max_tokens or self.runner.batch_max_tokens,
            max_running_requests=options.max_running_requests,
            num_pages=pages,
            page_size=options.page_size,
            prefill_interval=options.prefill_interval,
            mixed=options.enable_prefill_decode_mixed,
            spare_pages=spare,
        )

    def _too_long(self, request: Request) -> RequestError:
        limits = self._scheduler.limits
        return RequestError(
            f"a prompt of {request.prompt_length} tokens with up to {request.max_length - request.prompt_length} new "
            f"ones can never fit the cache of {limits.num_pages * limits.page_size} tokens; ask for fewer, or raise "
            "max_cache_tokens"
        )


def _outline(model: Any) -> tuple[Any, ...]:
    """What `submit` needs to be current. All else about the model is looked at by the first step."""
    return embedding_shape(model), model.dtype, model.device
