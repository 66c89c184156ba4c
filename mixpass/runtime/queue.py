"""The requests on an engine, the scheduler's state, and the locks that guard them."""

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from mixpass.config import Options
from mixpass.errors import RequestError
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.execution.workspace import batch_of
from mixpass.runtime.packing import pack
from mixpass.runtime.request import Lockstep, Request
from mixpass.scheduling.scheduler import Limits, Plan, Scheduler

P = ParamSpec("P")
T = TypeVar("T")

CPU_SPARE_BYTES = 1 << 30  # that cached prefixes may add to a CPU's resident memory, unless the cache's size is given
SCORED_LOGITS = (2**24, 2**27)  # in one step of the prompts that are scored, on a CPU and on a GPU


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
    expert_hits: int = 0
    expert_misses: int = 0
    expert_bytes_read: int = 0
    compilations: int = 0
    used_pages: int = 0
    total_pages: int = 0
    running_requests: int = 0
    waiting_requests: int = 0
    cache_bytes_per_token: int = 0
    state_bytes: int = 0
    state_slots: int = 0
    pages_per_snapshot: int = 0


class Scheduled(NamedTuple):
    """What one step runs."""

    plan: Plan[Request]
    chunks: dict[Request, Chunk]  # in the batch's order
    batch: Batch
    prefill_tokens: int
    decode_tokens: int  # draft tokens included
    prefix_hit_tokens: int


def _locked(change: Callable[Concatenate["RequestQueue", P], T]) -> Callable[Concatenate["RequestQueue", P], T]:
    """Makes a change under the queue's lock. If it is interrupted, the queue is rebuilt before anyone sees it."""

    def locked(queue: "RequestQueue", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with queue._lock:
            try:
                return change(queue, *args, **kwargs)
            except BaseException:
                queue._rebuild()
                raise

    return functools.update_wrapper(locked, change)


class RequestQueue:
    """Only its own methods change it. No lock is held while the model runs, so `submit` and `cancel` never wait.

    `live` and each request's ids are the source of truth. After an interrupt, `restart` rebuilds the rest from them.
    """

    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._options = runner, options
        self.scheduler = Scheduler[Request](self._limits())
        self.stats = Stats()
        self.live: dict[Request, None] = {}
        self._updated: dict[Request, None] | None = None  # during a step: those that gained tokens or ended in it
        self._groups = WeakKeyDictionary[Lockstep, None]()  # Each lasts as long as its call.
        self._unstreamed: dict[Request, None] = {}
        self._lock, self._streaming = threading.RLock(), threading.RLock()

    @property
    def busy(self) -> bool:
        return bool(self.live or self._unstreamed)

    def lockstep_groups(self) -> list[Lockstep]:
        with self._lock:
            return list(self._groups) if self._groups else []

    def fits(self, requests: list[Request]) -> bool:
        return self.scheduler.fits(requests)

    def add(self, requests: list[Request]) -> None:
        """All of these, next to each other, or none of them."""
        for request in requests:
            if not self.fits([request]):
                raise self._too_long(request)
        self._add(requests)

    @_locked
    def _add(self, requests: list[Request]) -> None:
        self._groups.update({request.lockstep: None for request in requests if request.lockstep})
        self.live.update(dict.fromkeys(requests))
        for request in requests:
            self._set_prefix_sharing(request)
            # Two groups that had each got some of their rows admitted could wait for each other's pages.
            request.may_pass = not request.lockstep or len(requests) == 1
            self.scheduler.add(request)

    @_locked
    def end(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        if request in self.live:
            request.error, request.finish_reason = error, reason
            self.scheduler.remove(request, tainted=error is not None)
            self._mark_updated(request)
            del self.live[request]
            request.drafter, request.matcher = None, None
            self.update_stats()

    @_locked
    def begin_step(self) -> None:
        if self._updated is None:
            self._updated = {}
        else:  # The last step did not end, and a second interrupt may have cut its recovery short.
            self._rebuild()

    @_locked
    def plan_drafts(self, plan: Callable[[Scheduler[Request]], T]) -> T:
        """Lets `plan` read the running requests while none can come or go."""
        return plan(self.scheduler)

    @_locked
    def next_prompts(self) -> list[Request]:
        return self.scheduler.next_prompts

    @_locked
    def schedule(self, most_prefill: int | None) -> Scheduled:
        scheduler = self.scheduler
        hits, plan = scheduler.prefix_hit_tokens, scheduler.schedule(most_prefill)
        chunks, batch = batch_of(pack(plan), len(plan.decodes), self._runner.options, scheduler.pool.size)
        drafts = sum(len(request.drafts) for request in plan.decodes if request.drafts)
        tokens = sum(size for _, size in plan.prefills), len(plan.decodes) + drafts
        return Scheduled(plan, chunks, batch, *tokens, scheduler.prefix_hit_tokens - hits)

    @_locked
    def advance(self, step: Scheduled, dequantized_tokens: int, start_time: float) -> None:
        """Records that the step's batch has run."""
        self.scheduler.advance(step.plan)
        for request, _ in step.plan.prefills:
            if request.cached_tokens is None:
                request.cached_tokens, request.scheduled_time = step.chunks[request].start, start_time
        stats = self.stats
        stats.steps += 1
        stats.mixed_steps += bool(step.prefill_tokens and step.decode_tokens)
        stats.prefill_tokens += step.prefill_tokens
        stats.decode_tokens += step.decode_tokens
        stats.draft_tokens += step.decode_tokens - len(step.plan.decodes)
        stats.prefix_hit_tokens += step.prefix_hit_tokens
        stats.dequantized_tokens += dequantized_tokens

    @_locked
    def append(self, tokens: Iterable[tuple[Request, int]]) -> None:
        """Each token is appended before the next is asked for, so a generator sees which drafts were accepted."""
        for request, token in tokens:
            self._mark_updated(request)
            if request.append(token):
                self.stats.accepted_draft_tokens += 1
            if request.num_prompt_logprobs is not None:
                self._set_prefix_sharing(request)
            if reason := request.end_reason():
                self.end(request, reason)

    @_locked
    def end_step(self) -> list[Request]:
        """The requests that gained tokens or ended since the last step that ended."""
        updated, self._updated = list(self._updated or ()), None
        self.update_stats()
        return updated

    def flush_streamers(self) -> None:
        """It takes no lock of the queue's, since a streamer may block."""
        while self._unstreamed:
            with self._streaming:
                for request in list(self._unstreamed):
                    try:
                        self._unstreamed.pop(request, None)
                        request.flush_streamer()
                    except Exception as error:
                        request.streamer = None
                        self.end(request, "error", error)
                        request.error, request.finish_reason = error, "error"
                    except BaseException:
                        self._unstreamed[request] = None
                        raise

    @_locked
    def restart(self) -> None:
        """Forgets every cached page, and queues the live requests again."""
        self._rebuild()

    @_locked
    def start_call(self) -> None:
        """From now on, the pages that are cached already count as old."""
        self.scheduler.pool.start_call()

    @property
    def reused_old_pages(self) -> bool:
        return self.scheduler.pool.reused_older

    @property
    def caches_pages(self) -> bool:
        return bool(self.scheduler.pool.key_of)

    @_locked
    def caches_old_pages(self) -> bool:
        return not self.scheduler.pool.recent.issuperset(self.scheduler.pool.key_of)

    def update_stats(self) -> Stats:
        stats, scheduler, runner = self.stats, self.scheduler, self._runner
        stats.forced_prefills, stats.preemptions = scheduler.forced_prefills, scheduler.preemptions
        stats.used_pages, stats.total_pages = len(scheduler.pool.holders), scheduler.pool.size
        stats.running_requests, stats.waiting_requests = len(scheduler.running), len(scheduler.waiting)
        stats.compilations, stats.cache_bytes_per_token = runner.compilations, runner.cache_bytes_per_token
        stats.state_bytes, stats.pages_per_snapshot = runner.state_bytes, scheduler.limits.snapshot_pages
        stats.state_slots = scheduler.limits.max_running_requests
        return stats

    def _rebuild(self) -> None:
        self.scheduler.restart(self._limits(), self.live)
        for request in list(self.live):
            self._set_prefix_sharing(request)
            if reason := request.finish_reason or request.end_reason():
                self.end(request, reason, request.error)
            elif not self.fits([request]):
                self.end(request, "error", self._too_long(request))
        self.update_stats()

    def _too_long(self, request: Request) -> RequestError:
        limits = self.scheduler.limits
        return RequestError(
            f"a prompt of {request.prompt_length} tokens with up to {request.max_length - request.prompt_length} new "
            f"ones can never fit the cache of {limits.num_pages * limits.page_size} tokens; ask for fewer, or raise "
            "max_cache_tokens"
        )

    def _mark_updated(self, request: Request) -> None:
        if self._updated is not None:
            self._updated[request] = None
        if request.streamer is not None:
            self._unstreamed[request] = None

    def _set_prefix_sharing(self, request: Request) -> None:
        shares = self._options.enable_prefix_caching and request.embeddings is None
        salt = request.cache_salt, self._runner.rope_regime(request.prompt_length), request.routing is not None
        request.prefix_salt = salt if shares else None
        request.skips_prefix = not request.scores_prompt

    def _limits(self) -> Limits:
        options, runner, pages, spare = self._options, self._runner, self._runner.num_pages, None
        if options.max_cache_tokens is not None:
            pages = min(pages, options.max_cache_tokens // options.page_size)
        elif runner.device.type == "cpu":
            spare = CPU_SPARE_BYTES // max(1, runner.cache_bytes_per_token * options.page_size)
        return Limits(
            batch_max_tokens=options.batch_max_tokens or runner.batch_max_tokens,
            max_running_requests=min(options.max_running_requests, runner.memory.state_slots),
            num_pages=pages,
            page_size=options.page_size,
            prefill_interval=options.prefill_interval,
            mixed=options.enable_prefill_decode_mixed,
            spare_pages=spare,
            snapshot_pages=runner.memory.snapshot_pages,
            scored_tokens=max(1, SCORED_LOGITS[runner.device.type == "cuda"] // runner.vocab_size),
        )
