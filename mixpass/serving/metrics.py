"""What `/metrics` reports."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mixpass.chat.choice import Choice
from mixpass.runtime.engine import Engine

SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7)]
COUNTERS = {
    "steps": "Forward passes",
    "mixed_steps": "Steps with both prefill and decode",
    "forced_prefills": "Prefills that the starvation guard forced",
    "preemptions": "Sequences that gave up their pages, to be computed again",
    "prefill_tokens": "Tokens run as prefill",
    "decode_tokens": "Tokens run as decode",
    "prefix_hit_tokens": "Tokens found in the cache on admission",
    "draft_tokens": "Guessed tokens that were run",
    "accepted_draft_tokens": "Guessed tokens that were kept",
}
GAUGES = {
    "running_requests": "Sequences that hold cache",
    "waiting_requests": "Sequences that wait for cache",
    "used_pages": "Cache pages held by live sequences",
    "total_pages": "Cache pages in all",
}


class ServerMetrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="mixpass", registry=registry)
        histogram = partial(Histogram, namespace="mixpass", unit="seconds", buckets=SECONDS, registry=registry)
        self.refusals = counter("error_responses", "Calls answered with an error status", ["status"])
        self.failed_steps = counter("failed_steps", "Steps that raised")
        self._finished = counter("finished_requests", "Sequences that ended", ["reason"])
        self._prompt_tokens = counter("prompt_tokens", "In the prompts that were read to their end")
        self._new_tokens = counter("completion_tokens", "Tokens generated")
        self._queue_time = histogram("request_queue_time", "From a sequence's submission to the step that first ran it")
        self._first_token = histogram("time_to_first_token", "From a call's arrival to a sequence's first token")
        self._between_tokens = histogram("inter_token_latency", "From one token of a sequence to its next")
        self._duration = histogram("request_duration", "From a call's arrival to a sequence's natural end")

    def observe(self, choice: Choice, seen: int, arrival: float) -> None:
        """Counts what a choice has gained since it had `seen` tokens."""
        times, scheduled = choice.request.token_times, choice.request.scheduled_time
        if not seen and scheduled is not None:
            self._queue_time.observe(scheduled - choice.request.submit_time)
        if not seen and (choice.offsets or choice.finish_reason == "length"):  # one that only scores has no token
            self._prompt_tokens.inc(choice.request.prompt_length)
        for at in range(seen, len(choice.offsets)):
            self._new_tokens.inc()
            if at:
                self._between_tokens.observe(times[at] - times[at - 1])
            else:
                self._first_token.observe(times[0] - arrival)
        if choice.finish_reason:
            self._finished.labels(choice.finish_reason).inc()
        if choice.finish_reason in ("stop", "length"):
            self._duration.observe(times[-1] - arrival)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for name, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"mixpass_{name}", meaning, getattr(stats, name))
        for name, meaning in GAUGES.items():
            yield GaugeMetricFamily(f"mixpass_{name}", meaning, getattr(stats, name))
