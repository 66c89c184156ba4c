"""`max_step_seconds`, on a clock that charges each step for its tokens."""

from types import SimpleNamespace

import pytest

import mixpass
from mixpass.config import Options
from mixpass.runtime import pacing, step
from tests.runtime.support import expected, new_engine, prompt


def timed_steps(monkeypatch, fixed, streams=1, **options):
    engine, now = new_engine(batch_max_tokens=128, **options), [0.0]
    run = engine.runner.run

    def charged(batch):
        now[0] += fixed + sum(0.02 * len(chunk.tokens) for chunk in batch.chunks)
        return run(batch)

    monkeypatch.setattr(engine.runner, "run", charged)
    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    for _ in range(streams):
        engine.submit(prompt(3), max_new_tokens=99)
    engine.step(), engine.step()
    request, steps = engine.submit(prompt(200), max_new_tokens=1), []
    while not request.finish_reason:
        start = now[0]
        steps.append((engine.step().prefill_tokens, now[0] - start))
    assert request.tokens == expected(prompt(200), max_new_tokens=1)
    return steps[:-1]


def test_steps_take_about_that_long_while_something_decodes(monkeypatch):
    seconds = [seconds for _, seconds in timed_steps(monkeypatch, 0.2, max_step_seconds=1)]
    assert max(seconds) < 1.15 and min(seconds[2:]) > 0.85


@pytest.mark.parametrize(("streams", "seconds", "tokens"), [(0, 1, 128), (1, None, 127)])
def test_otherwise_chunks_are_whole(monkeypatch, streams, seconds, tokens):
    assert timed_steps(monkeypatch, 0.2, streams, max_step_seconds=seconds)[0][0] == tokens


def test_prefill_is_not_starved_by_many_streams(monkeypatch):
    assert min(tokens for tokens, _ in timed_steps(monkeypatch, 0.2, 40, max_step_seconds=1)) >= 40


def test_prefill_keeps_a_share_if_decodes_alone_take_longer(monkeypatch):
    steps = timed_steps(monkeypatch, 1.5, max_step_seconds=1)
    assert steps[0][0] == pacing.LEAST_TOKENS and steps[-1][0] > 25


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), True, "1"])
def test_invalid_values(seconds):
    with pytest.raises(mixpass.ConfigError, match="max_step_seconds"):
        Options(max_step_seconds=seconds)
