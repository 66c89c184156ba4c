"""Runs, by the name of their settings, as a table and as JSON. The last name is the baseline of the ratios."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import median, median_high, median_low
from typing import Any

from mixpass.bench.metrics import Metrics, Run

Results = Mapping[str, Sequence[Run]]

LABELS = {
    "tokens_per_second": "output tokens/s",
    "first_token_median": "time to first token, median (ms)",
    "first_token_p99": "time to first token, p99 (ms)",
    "per_token_median": "time per token, median (ms)",
    "per_token_p99": "time per token, p99 (ms)",
    "longest_gap": "longest gap between tokens (ms)",
    "longest_wait": "longest wait for a first token (ms)",
}


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _middle(values: list[float]) -> float | None:
    """The median of ratios. Between two it is their geometric mean, so that 0.5 and 2 give 1 from either side."""
    return math.sqrt(median_low(values) * median_high(values)) if values else None


def _paired_ratios(runs: Sequence[Run], baseline: Sequence[Run], metric: str) -> list[float]:
    pairs = ((getattr(a.metrics, metric), getattr(b.metrics, metric)) for a, b in zip(runs, baseline, strict=True))
    return [ours / theirs for ours, theirs in pairs if ours is not None and theirs]


def medians(runs: Sequence[Run]) -> dict[str, float | None]:
    """Each metric's median over the repeats."""
    return {metric: _median(getattr(run.metrics, metric) for run in runs) for metric in Metrics._fields}


def ratios(runs: Sequence[Run], baseline: Sequence[Run]) -> dict[str, float | None]:
    """Each metric's median ratio between runs of the same turn."""
    return {metric: _middle(_paired_ratios(runs, baseline, metric)) for metric in Metrics._fields}


def _figures(runs: Sequence[Run]) -> dict[str, str]:
    cells = {
        LABELS[metric]: "-" if value is None else f"{value * (1 if metric == 'tokens_per_second' else 1000):,.1f}"
        for metric, value in medians(runs).items()
    }
    cells["seconds measured"] = f"{median(run.end - run.start for run in runs):,.1f}"
    for counter in runs[0].counters:
        cells[counter] = f"{median_low(run.counters[counter] for run in runs):,}"
    return cells


def _ratio_cell(values: list[float]) -> str:
    spread = f" ({min(values):.3f} to {max(values):.3f})" if len(values) > 1 else ""
    return f"{_middle(values):.3f}{spread}" if values else "-"


def table(results: Results) -> str:
    """Markdown. With repeats, a ratio is followed by its range. Three or more settings are numbered, to stay narrow."""
    key = ""
    if len(results) > 2:
        key = "".join(f"{number}. {name}\n" for number, name in enumerate(results, start=1)) + "\n"
        results = {f"#{number}": runs for number, runs in enumerate(results.values(), start=1)}
    *others, baseline = results
    columns = {name: _figures(runs) for name, runs in results.items()}
    for name in others:
        columns["ratio" if len(others) == 1 else f"{name} / {baseline}"] = {
            label: _ratio_cell(_paired_ratios(results[name], results[baseline], metric))
            for metric, label in LABELS.items()
        }
    rows = [["", *columns]]
    rows += [[label, *(cells.get(label, "") for cells in columns.values())] for label in columns[baseline]]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return key + "\n".join(
        f"| {' | '.join([label.ljust(first), *map(str.rjust, cells, widths)])} |" for label, *cells in rows
    )


def as_json(results: Results) -> dict[str, Any]:
    *_, baseline = results.values()
    return {
        name: {"metrics": medians(runs), "ratios": ratios(runs, baseline), "runs": list(map(_run_as_json, runs))}
        for name, runs in results.items()
    }


def _run_as_json(run: Run) -> dict[str, Any]:
    requests = [
        {"arrival": round(arrival, 6), "prompt_tokens": length, "token_times": [round(each, 6) for each in times]}
        for arrival, length, times in run.requests
    ]
    window = {"start": run.start, "end": run.end}
    return {"metrics": run.metrics._asdict(), **window, "counters": run.counters, "requests": requests}
