import itertools
import math
import statistics

import pytest

from mixpass import bench
from mixpass.bench import Arrival, Run, Timing, Workload, replaying
from mixpass.errors import MixpassError, RequestError
from mixpass.hf.version import Version
from mixpass.runtime import step
from tests.runtime.support import expected, new_engine, prompt


class Clock:
    """Time passes only in sleeps, and in forward passes, which take a second each."""

    now = 100.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock, runner = Clock(), new_engine().runner
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda batch: clock.sleep(1) or run(batch))
    monkeypatch.setattr(replaying, "time", clock)
    monkeypatch.setattr(step, "time", clock)
    monkeypatch.setattr(replaying.gc, "collect", lambda: 0)  # it takes longer than all the rest
    return clock


def test_latency_counts_from_when_a_request_was_due():
    arrivals = [Arrival(10.5, 4, 1), Arrival(0, 4, 3), Arrival(0.25, 20, 2)]
    run = bench.replay(new_engine(), Workload(arrivals))
    assert run.requests == [Timing(0, 4, [1, 2, 3]), Timing(0.25, 20, [3, 4]), Timing(10.5, 4, [11.5])]
    assert (run.metrics.tokens_per_second, run.metrics.longest_wait) == (6 / 11.5, 2.75)
    assert (run.counters["steps"], run.counters["mixed_steps"], run.counters["prefill_tokens"]) == (5, 2, 28)


def test_no_checksum_of_the_weights_is_timed(clock, monkeypatch):
    monkeypatch.setattr(Version, "checksum", lambda *_: clock.sleep(3))
    run = bench.replay(new_engine(), Workload([Arrival(0, 4, 1), Arrival(10, 4, 1)]))
    assert run.metrics.longest_wait == 1


def test_a_client_sends_its_next_request_when_its_last_one_ends():
    run = bench.replay(new_engine(), Workload([Arrival(0, 2, new) for new in (2, 5, 1, 1)], concurrency=2))
    assert [(each.arrival, each.token_times[0]) for each in run.requests] == [(0, 1), (0, 1), (2, 3), (3, 4)]


def test_a_steady_state_has_no_ramp_up_and_no_drain():
    engine = new_engine(batch_max_tokens=12)
    run = bench.replay(engine, bench.synthetic(9, 10, 4, concurrency=3), steady=True)
    assert (run.start, run.end) == (run.requests[0].token_times[-1], run.requests[-1].token_times[0])
    assert run.counters["steps"] == run.end - run.start > 0
    assert run.metrics.tokens_per_second == 3
    assert len(run.requests[-1].token_times) == 1 and not engine.busy


@pytest.mark.parametrize("workload", [bench.synthetic(3, 2, 2), bench.synthetic(3, 2, 9, rate=100)])
def test_a_load_with_no_steady_state_is_refused(workload):
    with pytest.raises(RequestError, match="no steady state"):
        bench.replay(new_engine(), workload, steady=True)


def test_end_tokens_are_ignored(monkeypatch):
    engine, ids = new_engine(), prompt(5)
    monkeypatch.setattr(engine.runner.model.generation_config, "eos_token_id", expected(ids, max_new_tokens=1))
    assert len(list(engine.submit(ids, max_new_tokens=4).stream())) == 1
    assert len(bench.replay(engine, Workload([Arrival(0, ids, 4)])).requests[0].token_times) == 4


@pytest.mark.parametrize(("late", "message"), [(Arrival(1e6, 10**12, 9), "never fit"), (Arrival(1e6, [256], 1), "256")])
def test_an_impossible_request_is_refused_before_the_run(clock, late, message):
    with pytest.raises(RequestError, match=message):
        bench.replay(new_engine(max_cache_tokens=64), Workload([Arrival(0, 2, 2), late]))
    assert clock.now == Clock.now


def test_a_failed_request_fails_the_run_and_leaves_the_engine_idle():
    engine, spoil = new_engine(), [lambda ids, scores: scores * math.nan if ids.shape[1] == 3 else scores]
    with pytest.raises(MixpassError, match=r"request 2 failed.*NaN"):
        bench.replay(engine, Workload([Arrival(0, 9, 9), Arrival(0, 2, 9)]), logits_processor=spoil)
    assert not engine.busy


def test_engines_take_turns_and_no_run_reuses_the_pages_of_another(monkeypatch):
    order, replay = [], replaying.replay
    monkeypatch.setattr(replaying, "replay", lambda *args, name, **how: order.append(name) or replay(*args, **how))
    engines = {"a": new_engine(), "b": new_engine(enable_prefix_caching=False)}
    results = bench.compare(engines, bench.synthetic(2, 8, 1, shared_prefix=8), repeats=2, warm_ups=1)
    assert "".join(order) == "aabbbbaa"
    assert [[run.counters["prefix_hit_tokens"] for run in runs] for runs in results.values()] == [[8, 8], [0, 0]]


def test_metrics_count_only_the_window():
    requests = [Timing(0, 1, [1, 8, 10, 13, 30]), Timing(2, 1, [10, 11]), Timing(9, 1, [13]), Timing(9, 1, [30])]
    assert Run(requests, 8, 13, {}).metrics == pytest.approx((1, 6, 7.96, 1.75, 2.485, 3, 8))
    assert Run(requests[2:], 8, 13, {}).metrics == (0.2, 4, 4, None, None, None, 4)


def test_ratios_pair_the_runs_of_one_turn():
    def runs(*seconds):
        return [Run([Timing(0, 1, [end])], 0, end, {}) for end in seconds]

    results = {"on": runs(1, 2, 9), "off": runs(2, 8, 3)}
    assert bench.ratios(*results.values())["longest_wait"] == 0.5
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in bench.table(results).splitlines()]
    assert rows[0] == ["", "on", "off", "ratio"]
    assert ["longest wait for a first token (ms)", "2,000.0", "3,000.0", "0.500 (0.250 to 3.000)"] in rows
    assert ["longest gap between tokens (ms)", "-", "-", "-"] in rows
    assert bench.ratios(runs(1, 4), runs(2, 2))["longest_wait"] == 1

    lines = bench.table(results | {"neither": runs(4, 4, 4)}).splitlines()
    assert lines[:4] == ["1. on", "2. off", "3. neither", ""]
    assert lines[4].replace(" ", "") == "||#1|#2|#3|#1/#3|#2/#3|"
    assert lines[12].replace(" ", "").endswith("|2,000.0|3,000.0|4,000.0|0.500(0.250to2.250)|0.750(0.500to2.000)|")


def test_synthetic_arrivals():
    timed, at_once = (bench.synthetic(4000, (3, 5), 7, rate=rate, seed=1) for rate in (50, None))
    times, lengths, new = zip(*timed.arrivals, strict=True)
    pauses = [after - before for before, after in itertools.pairwise(times)]
    assert (statistics.mean(pauses), statistics.stdev(pauses)) == pytest.approx((0.02, 0.02), rel=0.06)
    assert (set(lengths), set(new)) == ({3, 4, 5}, {7})
    assert at_once.arrivals == [Arrival(0, length, 7) for length in lengths]
    first, again, other = (bench.synthetic(3, 9, 1, rate=1, seed=seed).with_ids(99) for seed in (1, 1, 2))
    assert first == again != other
