"""One step: draft, schedule, run, sample."""

import time
from dataclasses import dataclass, field

import torch

from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.collector import collector_paused
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.execution.workspace import batch_of
from mixpass.runtime.outcome import record
from mixpass.runtime.packing import logits_to_hold, pack, rows_to_sample, show_hidden_states
from mixpass.runtime.queue import RequestQueue
from mixpass.runtime.request import Request
from mixpass.runtime.sampler import sample
from mixpass.runtime.speculation import draft
from mixpass.runtime.watcher import ModelWatcher
from mixpass.scheduling.scheduler import Plan

LARGE_BATCH = 128  # requests: so many make enough objects in a step to set off Python's garbage collector


@dataclass(frozen=True)
class Step:
    prefill_tokens: int = 0
    decode_tokens: int = 0  # draft tokens included
    requests: list[Request] = field(default_factory=list)  # those that gained tokens or ended in this step


def run_step(runner: Runner, queue: RequestQueue, watcher: ModelWatcher) -> Step:
    watcher.before_step()
    draft(runner, queue, watcher.drafters)
    # A step's objects reach the collector's oldest generation and would trigger a full collection, which with torch
    # loaded stalls every request for a third of a second. Reference counting frees them anyway.
    with collector_paused(len(queue.scheduler.running) >= LARGE_BATCH):
        prefill_tokens, decode_tokens = _run_batch(runner, queue, watcher)
    queue.flush_streamers()
    return Step(prefill_tokens, decode_tokens, list(queue.updated or ()))


def _run_batch(runner: Runner, queue: RequestQueue, watcher: ModelWatcher) -> tuple[int, int]:
    with queue.lock:
        hits, plan = queue.scheduler.prefix_hit_tokens, queue.scheduler.schedule()
        chunks, batch = batch_of(pack(plan), len(plan.decodes), runner.options, queue.scheduler.pool.size)
        prefill_tokens = sum(size for _, size in plan.prefills)
        decode_tokens = len(plan.decodes) + sum(len(request.drafts) for request in plan.decodes if request.drafts)
    if not watcher.accepts_reused_pages():
        queue.scheduler.prefix_hit_tokens = hits
        return _run_batch(runner, queue, watcher)
    for request, _ in plan.prefills:
        if request.cached_tokens is None:
            request.cached_tokens = chunks[request].start
    if chunks:
        logits, dequantized = runner.run(batch)
        show_hidden_states(chunks, runner.hidden_states)
        _sample_and_append(queue, plan, chunks, logits)
        stats = queue.stats
        stats.steps += 1
        stats.mixed_steps += bool(prefill_tokens and decode_tokens)
        stats.prefill_tokens += prefill_tokens
        stats.decode_tokens += decode_tokens
        stats.draft_tokens += decode_tokens - len(plan.decodes)
        stats.dequantized_tokens += dequantized
    return prefill_tokens, decode_tokens


def _sample_and_append(
    queue: RequestQueue, plan: Plan[Request], chunks: dict[Request, Chunk], logits: torch.Tensor
) -> None:
    held = logits_to_hold(chunks, logits)
    rows, logits = rows_to_sample(chunks, logits)
    draws = sample(logits, rows) if rows else None

    with queue.lock:
        queue.scheduler.advance(plan)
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
                continue  # It ended meanwhile, or this row follows a rejected draft.
            try:
                reason = record(row, index, draws, logits, now)
            except Exception as error:
                queue.end(request, "error", error)
                continue
            if not in_prompt and not request.finish_reason:
                queue.append(request, draws.tokens[index], reason)
