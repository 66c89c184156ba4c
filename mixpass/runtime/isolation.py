"""Finds the requests that make a step raise, by running each of the step's requests alone."""

import traceback
from dataclasses import replace

from mixpass.errors import MixpassError
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.packing import prefill_chunk
from mixpass.runtime.queue import Scheduled
from mixpass.runtime.request import Request

PATIENCE_WITH_RANKS = 10  # seconds


def requests_at_fault(runner: Runner, step: Scheduled, error: Exception) -> dict[Request, Exception]:
    """Each with its own error. There are none if the fault is the engine's, or does not repeat. It spoils the cache."""
    traceback.clear_frames(error.__traceback__)  # or the step's activations would stay in memory
    if isinstance(error, MixpassError) or not runner.ranks.all_arrive(PATIENCE_WITH_RANKS):
        return {}
    if _error_of(runner, [Batch([Chunk([0], 0, [0], 0, 1, 1)], decodes=0)]):  # Then any request would fail.
        return {}
    errors, decodes, size = {}, set(step.plan.decodes), runner.batch_max_tokens
    for request, chunk in step.chunks.items():
        earlier = [prefill_chunk(request, at, min(at + size, chunk.start)) for at in range(0, chunk.start, size)]
        own = (replace(each, pages=chunk.pages, state_slot=0, restore=(), saves=()) for each in (*earlier, chunk))
        batches = (Batch([each], int(request in decodes and each.start == chunk.start)) for each in own)
        if alone := _error_of(runner, list(batches)):
            errors[request] = alone
    return errors


def _error_of(runner: Runner, batches: list[Batch]) -> Exception | None:
    try:
        for batch in batches:
            runner.run(batch)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        return error
    return None
