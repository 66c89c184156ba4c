"""One step: draft, schedule, run, sample."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from mixpass.config import Options
from mixpass.ops.offloaded import counting_experts
from mixpass.runtime.drafting import Drafters
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.isolation import requests_at_fault
from mixpass.runtime.outcome import record
from mixpass.runtime.pacing import Pacer
from mixpass.runtime.packing import next_column, rows_to_sample, show_hidden_states
from mixpass.runtime.queue import RequestQueue, Scheduled
from mixpass.runtime.request import Lockstep, Request
from mixpass.runtime.routing import RoutingByPage
from mixpass.runtime.sampler import Draws, LogitsRow, sample
from mixpass.runtime.speculation import draft
from mixpass.runtime.watcher import ModelWatcher

LARGE_BATCH = 128  # requests: so many make enough objects in a step to set off Python's garbage collector


@dataclass(frozen=True)
class Step:
    prefill_tokens: int = 0
    decode_tokens: int = 0  # draft tokens included
    requests: list[Request] = field(default_factory=list)  # those that gained tokens or ended in this step


class Stepper:
    """Only the thread that may step calls it."""

    def __init__(self, runner: Runner, options: Options, queue: RequestQueue, watcher: ModelWatcher) -> None:
        self._runner, self._queue, self._watcher = runner, queue, watcher
        self.drafters, self._routing = Drafters(runner), RoutingByPage(options.page_size)
        seconds = options.max_step_seconds
        self._pacer = None if seconds is None else Pacer(seconds, self.drafters.cost)

    def release(self) -> None:
        self.drafters.release()
        self._routing.clear()

    def step(self) -> Step:
        runner, queue = self._runner, self._queue
        queue.begin_step()
        tokens = 0, 0
        groups = queue.lockstep_groups()
        if queue.live:
            self._watcher.before_step()
        if queue.live and not _sample_columns(runner, queue, groups):  # Drafts may have left a column ready.
            # A step's objects reach the collector's oldest generation and would trigger a full collection, which with
            # torch loaded stalls every request for a third of a second. Reference counting frees them anyway.
            with collector_paused(queue.stats.running_requests >= LARGE_BATCH):
                tokens = self._run_batch()
            _sample_columns(runner, queue, groups)
        queue.flush_streamers()
        return Step(*tokens, queue.end_step())

    def _schedule(self) -> Scheduled:
        most_prefill = None
        if self._pacer and (prompts := self._queue.next_prompts()):
            own = self._pacer.budget(prompts, self._queue.stats.running_requests)
            most_prefill = min(self._runner.ranks.gather("a step's budget", own))
        return self._queue.schedule(most_prefill)

    def _run_batch(self) -> tuple[int, int]:
        runner, queue, start = self._runner, self._queue, time.perf_counter()
        draft(runner, queue, self.drafters)
        step = self._schedule()
        if not self._watcher.accepts_reused_pages():
            step = self._schedule()
        if not step.chunks:
            return 0, 0
        try:
            with counting_experts(queue.stats):
                logits, dequantized = runner.run(step.batch)
        except Exception as error:
            if not (errors := requests_at_fault(runner, step, error)):
                raise
            queue.restart()
            for request, own in errors.items():
                queue.end(request, "error", own)
            return 0, 0
        show_hidden_states(step.chunks, runner.hidden_states)
        self._record_routing(step)
        rows, logits = rows_to_sample(step.chunks, logits)
        draws = sample(logits, rows) if rows else None
        if self._pacer:
            if not draws:
                runner.hidden_states[:1, :1].cpu()  # A GPU may not have finished the step yet.
            chunks = [(step.chunks[request].start, size) for request, size in step.plan.prefills]
            self._pacer.observe(chunks, time.perf_counter() - start)
        queue.advance(step, dequantized, start)
        if draws:
            queue.append(_accepted(queue, rows, draws, logits))
        return step.prefill_tokens, step.decode_tokens

    def _record_routing(self, step: Scheduled) -> None:
        """Once an answer has begun, its tokens keep the routing that it was drawn under, even if they run again."""
        if wanted := [(request, request.routing) for request in step.chunks if request.routing is not None]:
            self._routing.write(step.batch.chunks, self._runner.program.routers, self._runner.routing)
        for request, routing in wanted:
            chunk, known = step.chunks[request], min(len(routing), len(request.ids) - 1) if request.new_tokens else 0
            if (end := chunk.start + len(chunk.tokens)) > known:
                routing.write(known, self._routing.read(chunk.pages, known, end))


def _sample_columns(runner: Runner, queue: RequestQueue, groups: list[Lockstep]) -> bool:
    """A column for each group that is ready. Returns whether there was one."""
    ready = [(group, column) for group in groups if (column := next_column(group))]
    for group, (rows, logits) in ready:
        try:
            draws = sample(logits, rows)
            draws.tokens = runner.ranks.share("a draw", draws.tokens)[0]
            queue.append(_accepted(queue, rows, draws, logits))
            group.column_untaken = True
        except BaseException as error:  # Half a column cannot be taken back, so even an interrupt ends the group.
            group.error = error
            for request in group.requests:
                queue.end(request, "error", error)
            if not isinstance(error, Exception):
                raise
    return bool(ready)


def _accepted(
    queue: RequestQueue, rows: list[LogitsRow], draws: Draws, logits: torch.Tensor
) -> Iterator[tuple[Request, int]]:
    now = time.perf_counter()
    for index, row in enumerate(rows):
        request, length = row.request, row.length
        in_prompt = length < request.prompt_length
        if request.finish_reason or not (in_prompt or request.computed == length):
            continue  # It ended meanwhile, or this row follows a rejected draft.
        try:
            record(row, index, draws, logits, now)
        except Exception as error:
            queue.end(request, "error", error)
        if not in_prompt and not request.finish_reason:
            yield request, draws.tokens[index]
