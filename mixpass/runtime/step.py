"""One step: draft, schedule, run, sample."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from mixpass.runtime.drafting import Drafters
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.isolation import requests_at_fault
from mixpass.runtime.outcome import record
from mixpass.runtime.packing import next_column, rows_to_sample, show_hidden_states
from mixpass.runtime.queue import RequestQueue
from mixpass.runtime.request import Lockstep, Request
from mixpass.runtime.sampler import Draws, LogitsRow, sample
from mixpass.runtime.speculation import draft
from mixpass.runtime.watcher import ModelWatcher

LARGE_BATCH = 128  # requests: so many make enough objects in a step to set off Python's garbage collector


@dataclass(frozen=True)
class Step:
    prefill_tokens: int = 0
    decode_tokens: int = 0  # draft tokens included
    requests: list[Request] = field(default_factory=list)  # those that gained tokens or ended in this step


def run_step(runner: Runner, queue: RequestQueue, watcher: ModelWatcher, drafters: Drafters) -> Step:
    queue.begin_step()
    tokens = 0, 0
    groups = queue.lockstep_groups()
    if queue.live:
        watcher.before_step()
    if queue.live and not _sample_columns(runner, queue, groups):  # Drafts may have left a column ready.
        draft(runner, queue, drafters)
        # A step's objects reach the collector's oldest generation and would trigger a full collection, which with
        # torch loaded stalls every request for a third of a second. Reference counting frees them anyway.
        with collector_paused(queue.stats.running_requests >= LARGE_BATCH):
            tokens = _run_batch(runner, queue, watcher)
        _sample_columns(runner, queue, groups)
    queue.flush_streamers()
    return Step(*tokens, queue.end_step())


def _run_batch(runner: Runner, queue: RequestQueue, watcher: ModelWatcher) -> tuple[int, int]:
    step = queue.schedule()
    if not watcher.accepts_reused_pages():
        step = queue.schedule()
    if not step.chunks:
        return 0, 0
    try:
        logits, dequantized = runner.run(step.batch)
    except Exception as error:
        if not (errors := requests_at_fault(runner, step, error)):
            raise
        queue.restart()
        for request, own in errors.items():
            queue.end(request, "error", own)
        return 0, 0
    show_hidden_states(step.chunks, runner.hidden_states)
    rows, logits = rows_to_sample(step.chunks, logits)
    draws = sample(logits, rows) if rows else None
    queue.advance(step, dequantized)
    if draws:
        queue.append(_accepted(queue, rows, draws, logits))
    return step.prefill_tokens, step.decode_tokens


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
