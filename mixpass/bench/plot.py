"""Draws runs. This needs matplotlib, the `plot` extra."""

from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from mixpass.bench.metrics import Run
from mixpass.bench.report import Results


def _longest_gaps(run: Run) -> tuple[list[float], list[float]]:
    """The times at which tokens came, and the longest gap that ended at each."""
    longest: dict[float, float] = {}
    for request in run.requests:
        for before, at in pairwise(request.token_times):
            longest[at] = max(at - before, longest.get(at, 0))
    return list(longest), list(longest.values())


def draw(results: Results, title: str) -> Figure:
    """For each setting, the repeat with the median throughput. A ramp-up that was not measured is drawn faint."""
    figure = Figure(figsize=(12, 3.9), layout="constrained")
    output, waits, gaps = figure.subplots(1, 3, sharex=True)
    for number, (name, runs) in enumerate(results.items()):
        run = sorted(runs, key=lambda each: each.metrics.tokens_per_second)[(len(runs) - 1) // 2]
        color, marker = f"C{number}", "ox+^sv"[number % 6]
        times = np.sort([0.0, *(at for request in run.requests for at in request.token_times)])
        counts, measured = np.arange(len(times)), times >= run.start
        output.step(times, counts, where="post", color=color, alpha=0.25)
        output.step(times[measured], counts[measured], where="post", color=color, label=name)

        arrivals, firsts = np.array([(request.arrival, request.token_times[0]) for request in run.requests]).T
        faint = np.where(firsts > run.start, 0.9, 0.2)
        waits.scatter(arrivals, firsts - arrivals, s=22, color=color, marker=marker, alpha=faint)

        ends, lengths = map(np.array, _longest_gaps(run))
        if len(ends):
            gaps.scatter(ends, lengths, s=12, color=color, marker=marker, alpha=np.where(ends > run.start, 0.9, 0.2))
    output.set(title="Output so far", xlabel="seconds", ylabel="tokens")
    waits.set(title="Time to each request's first token", xlabel="its arrival, seconds", ylabel="seconds")
    gaps.set(title="Longest gap between tokens, by step", xlabel="seconds", ylabel="seconds")
    for axes in figure.axes:
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, parse_math=False)
    return figure


def formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes())
