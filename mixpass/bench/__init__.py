"""Replays timed arrivals against an engine, and measures throughput and latency. `docs/bench.md` is the manual."""

from mixpass.bench.metrics import Metrics, Run, Timing
from mixpass.bench.replaying import compare, replay
from mixpass.bench.report import as_json, medians, ratios, table
from mixpass.bench.workload import Arrival, Workload, synthetic

__all__ = [
    "Arrival",
    "Metrics",
    "Run",
    "Timing",
    "Workload",
    "as_json",
    "compare",
    "medians",
    "ratios",
    "replay",
    "synthetic",
    "table",
]
