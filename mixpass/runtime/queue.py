"""The requests on an engine, the scheduler's state, and the locks that guard them."""

import threading
from dataclasses import dataclass

from mixpass.config import Options
from mixpass.errors import RequestError
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.request import Request
from mixpass.scheduling.scheduler import Limits, Scheduler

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
    compilations: int = 0
    used_pages: int = 0
    total_pages: int = 0
    running_requests: int = 0
    waiting_requests: int = 0
    cache_bytes_per_token: int = 0
    state_bytes: int = 0
    state_slots: int = 0
    pages_per_snapshot: int = 0


class RequestQueue:
    """Hold `lock` to change it. A step does not hold it while the model runs, so `submit` and `cancel` never wait.

    `live` and each request's ids are the source of truth. After an interrupt, `restart` rebuilds the rest from them.
    """

    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._options = runner, options
        self.scheduler = Scheduler[Request](self._limits())
        self.stats = Stats()
        self.live: dict[Request, None] = {}
        self.updated: dict[Request, None] | None = None  # during a step: those that gained tokens or ended in it
        self._unstreamed: dict[Request, None] = {}
        self.lock, self._streaming = threading.RLock(), threading.RLock()

    def add(self, request: Request) -> None:
        self._set_prefix_sharing(request)
        self.live[request] = None
        self.scheduler.add(request)

    def append(self, request: Request, token: int, reason: str | None = None) -> None:
        if request.append(token):
            self.stats.accepted_draft_tokens += 1
        if request.num_prompt_logprobs is not None:
            self._set_prefix_sharing(request)
        self._mark_updated(request)
        if reason := reason or request.natural_end():
            self.end(request, reason)

    def end(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        if request in self.live:
            self.scheduler.remove(request, tainted=error is not None)
            self._mark_updated(request)
            request.error, request.finish_reason = error, reason
            del self.live[request]
            request.drafter, request.matcher, request.held_logits = None, None, {}
            self.update_stats()

    def flush_streamers(self) -> None:
        """Call it without the lock, since a streamer may block."""
        while self._unstreamed:
            with self._streaming:
                for request in list(self._unstreamed):
                    self._unstreamed.pop(request, None)
                    try:
                        request.flush_streamer()
                    except Exception as error:
                        with self.lock:
                            self.end(request, "error", error)
                            request.error, request.finish_reason = error, "error"

    def restart(self) -> None:
        """Forgets every cached page, and queues the live requests again."""
        with self.lock:
            self.scheduler.restart(self._limits(), self.live)
            for request in list(self.live):
                self._set_prefix_sharing(request)
                if reason := request.finish_reason or request.natural_end():
                    self.end(request, reason, request.error)
                elif not self.scheduler.fits([request]):
                    self.end(request, "error", self.too_long(request))
            self.update_stats()

    def waits_for_this_thread(self) -> bool:
        with self.lock:
            running = self.scheduler.running
            return bool(running) and all(each.parked and each.thread == threading.get_ident() for each in running)

    def too_long(self, request: Request) -> RequestError:
        limits = self.scheduler.limits
        return RequestError(
            f"a prompt of {request.prompt_length} tokens with up to {request.max_length - request.prompt_length} new "
            f"ones can never fit the cache of {limits.num_pages * limits.page_size} tokens; ask for fewer, or raise "
            "max_cache_tokens"
        )

    def update_stats(self) -> Stats:
        stats, scheduler, runner = self.stats, self.scheduler, self._runner
        stats.forced_prefills, stats.preemptions = scheduler.forced_prefills, scheduler.preemptions
        stats.prefix_hit_tokens = scheduler.prefix_hit_tokens
        stats.used_pages, stats.total_pages = len(scheduler.pool.holders), scheduler.pool.size
        stats.running_requests, stats.waiting_requests = len(scheduler.running), len(scheduler.waiting)
        stats.compilations, stats.cache_bytes_per_token = runner.compilations, runner.cache_bytes_per_token
        stats.state_bytes, stats.pages_per_snapshot = runner.state_bytes, scheduler.limits.snapshot_pages
        stats.state_slots = scheduler.limits.max_running_requests
        return stats

    def _mark_updated(self, request: Request) -> None:
        if (updated := self.updated) is not None:
            updated[request] = None
        if request.streamer is not None:
            self._unstreamed[request] = None

    def _set_prefix_sharing(self, request: Request) -> None:
        shares = self._options.enable_prefix_caching and request.embeddings is None
        request.prefix_salt = (self._runner.rope_regime(request.prompt_length),) if shares else None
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
