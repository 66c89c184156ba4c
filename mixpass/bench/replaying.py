"""Drives an engine through a workload, on the calling thread."""

import copy
import gc
import random
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mixpass.bench.metrics import Run, Timing
from mixpass.bench.workload import Workload
from mixpass.errors import MixpassError, RequestError

if TYPE_CHECKING:
    from mixpass.runtime.engine import Engine
    from mixpass.runtime.request import Request

COUNTERS = ["steps", "mixed_steps", "forced_prefills", "preemptions"]
COUNTERS += ["prefill_tokens", "decode_tokens", "dequantized_tokens", "prefix_hit_tokens"]
EXACT_LENGTH = {"do_sample": False, "eos_token_id": None, "stop_strings": None, "max_time": None}
WARM_UP_TOKENS = 4
NO_STEADY_STATE = (
    "there is no steady state, since the last request starts before the first batch turns over: send more "
    "requests, or fewer at a time"
)


def _check(engine: "Engine", workload: Workload) -> None:
    """Refuses now what `submit` would refuse, perhaps minutes into the run."""
    capacity, vocab_size = engine.stats.total_pages * engine.options.page_size, engine.vocab_size
    for number, (_, prompt, new_tokens) in enumerate(workload.arrivals, start=1):
        tokens = workload.shared_prefix + (prompt if isinstance(prompt, int) else len(prompt)) + new_tokens
        if tokens - 1 > capacity:
            raise RequestError(
                f"request {number} has {tokens} tokens in all, and can never fit the cache of {capacity}: make it "
                "shorter, or raise max_cache_tokens"
            )
        if not isinstance(prompt, int) and max(prompt, default=0) >= vocab_size:
            raise RequestError(f"request {number} holds token id {max(prompt)}, outside the vocabulary of {vocab_size}")


def _warm_up(engine: "Engine", length: int, new_tokens: int, settings: dict[str, Any]) -> None:
    """A prefill, a mixed and a decode step, so that no kernel is first loaded in the measured time."""
    rng = random.Random("warm-up")
    with ExitStack() as cleanup:
        for _ in range(2):
            prompt = rng.choices(range(engine.vocab_size), k=min(length, engine.batch_max_tokens))
            cleanup.callback(engine.submit(prompt, max_new_tokens=min(new_tokens, WARM_UP_TOKENS), **settings).cancel)
            engine.step()
        engine.run_until(lambda: not engine.busy)


def replay(engine: "Engine", workload: Workload, *, steady: bool = False, name: str = "", **settings: Any) -> Run:
    """One warm run on an empty prefix cache. `settings` go to `submit`, and `name` labels the progress bar.

    A request can be submitted only between steps, but its latency counts from when it was due. With `steady`, the
    window opens once a request has ended and the first batch is full; the run stops at the last request's first token.
    """
    if engine.busy:
        raise MixpassError("a benchmark needs the engine to itself, and this one has unfinished requests")
    settings = EXACT_LENGTH | settings
    _check(engine, workload)
    pending = deque(workload.with_ids(engine.vocab_size))
    total, concurrency = len(pending), workload.concurrency or len(pending)
    at_once = sum(due == pending[0][0] for due, _, _ in pending)
    first_batch = min(at_once, concurrency, engine.options.max_running_requests)
    if steady and total <= first_batch:
        raise RequestError(NO_STEADY_STATE)

    _, prompt, new_tokens = max(pending, key=lambda arrival: len(arrival[1]) + arrival[2])
    _warm_up(engine, len(prompt), new_tokens, settings)
    engine.reset_prefix_cache()
    gc.collect()

    vacancies = deque([0.0] * min(concurrency, total))  # since when each free place has been free
    started, ended, end = 0, 0, 0.0
    opening = None if steady else (0.0, copy.copy(engine.stats))
    arrived: dict[Request, float] = {}  # each submitted request's time of arrival
    with ExitStack() as cleanup, tqdm(desc=name, total=total, unit="request", disable=None, leave=False) as bar:
        origin = time.perf_counter()
        while (started if steady else ended) < total:
            now = time.perf_counter() - origin
            while pending and vacancies and pending[0][0] <= now:
                due, prompt, new_tokens = pending.popleft()
                # Not `submit`, whose checksum of the weights would be timed.
                request = engine.make_request(prompt, max_new_tokens=new_tokens, **settings)
                arrived[request] = max(due, vacancies.popleft())
                cleanup.callback(request.cancel)  # None is left running, however the replay ends.
                engine.enqueue([request])
            if not engine.busy:
                time.sleep(pending[0][0] - now)
                continue
            for request in engine.step().requests:
                if request.error is not None:
                    raise MixpassError(f"request {list(arrived).index(request) + 1} failed: {request.error}")
                end = request.token_times[-1] - origin
                started += request.token_times[0] == request.token_times[-1]
                if request.finish_reason:
                    ended += 1
                    vacancies.append(end)
                    bar.update()
            if opening is None and ended and first_batch <= started < total:
                opening = end, copy.copy(engine.stats)
    if opening is None:
        raise RequestError(NO_STEADY_STATE)
    start, before = opening
    timings = [
        Timing(arrival, request.prompt_length, [each - origin for each in request.token_times])
        for request, arrival in arrived.items()
    ]
    return Run(timings, start, end, {key: getattr(engine.stats, key) - getattr(before, key) for key in COUNTERS})


def compare(
    engines: Mapping[str, "Engine"], workload: Workload, *, repeats: int = 1, warm_ups: int = 0, **how: Any
) -> dict[str, list[Run]]:
    """Each engine's runs, each after `warm_ups` that are thrown away. `how` goes to `replay`.

    The engines take turns in the order ABBA, so that a drift of the machine's speed favours none. Only one holds a
    cache at a time, and its CUDA graphs go with that.
    """
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    for turn in range(repeats):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            *_, run = (replay(engines[name], workload, name=name, **how) for _ in range(warm_ups + 1))
            runs[name].append(run)
            engines[name].release_cache()
    return runs
