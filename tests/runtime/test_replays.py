"""Replayed decode steps on a CPU. The eager subgraphs stand in for Inductor's, but in the last test."""

import itertools
import random
import signal
import sys

import pytest
import torch

import mixpass
from mixpass.kernels.cpu import backend
from mixpass.kernels.cpu.recording import NotReplayable, Recording
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cpu_recorder import CpuRecorder
from mixpass.runtime.execution.replays import ReplayCache
from tests import oracle, zoo
from tests.kernels.cases import linear
from tests.oracle import together


@pytest.fixture
def replays(monkeypatch):
    """Grows with each replay."""
    seen, replay = [], Recording.replay
    monkeypatch.setattr("mixpass.runtime.execution.replays.LEAST_CONTEXT", 8)
    monkeypatch.setattr(Recording, "replay", lambda recording: seen.append(recording) or replay(recording))
    return seen


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def replaying(model, **options):
    engine = oracle.exact(model, backend="cpu", **options).engine
    runner = engine.runner
    runner.graphs = ReplayCache(CpuRecorder(runner.program.kinds, runner.options, runner.memory, runner.device, 512))
    return engine


def pages(request):
    return range(20 * request, 20 * request + 20)


def assert_replays_alike(engine, model, replays):
    """Requests end one by one, and outgrow top-k, windows, groups and buckets of context on the way."""
    batch, new = oracle.prompts(2, 9, 5), (30, 14, 7)
    expected = [oracle.greedy(model, *case) for case in zip(batch, new, strict=True)]
    replays.clear()
    oracle.assert_same(together(engine, batch, new), expected)
    assert len(replays) >= 12


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "kimi_linear", "glm5_next", "dots3_note"])
def test_replays_give_the_models_logits(replays, name):
    model = oracle.shared_model(name)
    assert_replays_alike(replaying(model, page_size=5), model, replays)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "kimi_linear"])
def test_steps_with_drafts_are_replayed(replays, monkeypatch, name):
    """Steps of one shape share their rows out among the requests in many ways."""
    model, batch, rng = oracle.shared_model(name), oracle.prompts(2, 9), random.Random(0)
    engine, expected = replaying(model, page_size=5), [oracle.greedy(model, prompt, 60) for prompt in batch]
    prefilled = [engine.runner.run(Batch([Chunk(p, 0, pages(r), r, len(p), 1)], 0)) for r, p in enumerate(batch)]
    done = [1] * len(prefilled)
    while max(done) < 56:
        chunks = []
        for r, size in enumerate(rng.choice([(1, 3), (3, 1), (2, 2)])):
            tokens, start = expected[r][0][done[r] - 1 :][:size], len(batch[r]) + done[r] - 1
            chunks.append(Chunk(tokens, start, pages(r), r, len(batch[r]), size, drafts=size - 1))
        logits = engine.runner.run(Batch(chunks, 2))[0].split([chunk.logit_rows for chunk in chunks])
        for r, rows in enumerate(logits):
            torch.testing.assert_close(rows, expected[r][1][done[r] :][: len(rows)], atol=1e-4, rtol=1e-4)
            done[r] += rng.randint(1, len(rows))
    assert len(replays) >= 12


def test_the_cache_keeps_to_its_bytes(replays, monkeypatch):
    model = oracle.shared_model("deepseek_v32")
    engine = replaying(model, page_size=5)
    assert_replays_alike(engine, model, replays)
    monkeypatch.setattr(CpuRecorder, "most_bytes", engine.runner.graphs.nbytes // 2)
    engine.release_cache()
    assert_replays_alike(engine, model, replays)
    assert 0 < engine.runner.graphs.nbytes <= CpuRecorder.most_bytes


def two_layers(x, weight):
    return linear(backend, linear(backend, x, weight, None).relu(), weight, None).topk(3).values


@pytest.mark.usefixtures("three_threads")
def test_a_replay_runs_no_python_and_reuses_its_buffers():
    x, weight, recording, calls = torch.randn(4, 256), torch.randn(256, 256) / 16, Recording(), []

    def step():
        hidden = x
        for _ in range(50):
            hidden = linear(backend, hidden, weight, None)
        return two_layers(hidden, weight)

    result = recording.record(step)
    assert recording.nbytes < 25 * x.nbytes
    for _ in range(20):
        x.normal_(), calls.clear()
        sys.setprofile(lambda frame, event, _: calls.append(event))
        recording.replay()
        sys.setprofile(None)
        assert torch.equal(result, step()) and calls.count("call") <= 2


@pytest.mark.usefixtures("three_threads")
def test_an_error_in_a_replay_reaches_the_caller():
    x, weight, experts, recording = torch.randn(4, 256), torch.randn(2, 256, 256), torch.zeros(4).long(), Recording()
    result = recording.record(lambda: backend.routed_linear(x, weight, experts))
    experts[3] = 2
    with pytest.raises(IndexError, match="expert 2"):
        recording.replay()
    experts[3] = 1
    recording.replay()
    assert torch.equal(result, backend.routed_linear(x, weight, experts))


def test_a_step_that_reads_a_value_is_not_recorded():
    x = torch.ones(1)
    with pytest.raises(NotReplayable, match="item"):
        Recording().record(lambda: x * x.item())


def test_an_interrupt_at_any_call_leaves_nothing_recording():
    x, weight, previous = torch.randn(2, 8), torch.randn(8, 8), signal.signal(signal.SIGINT, signal.default_int_handler)

    def record():
        recording = Recording()
        return recording, recording.record(lambda: two_layers(recording.host_call(lambda: [x + 1])[0], weight))

    for place in itertools.count():
        events = itertools.count()
        try:
            sys.setprofile(lambda *_: next(events) == place and signal.raise_signal(signal.SIGINT))  # noqa: B023
            record()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            sys.setprofile(None)
        recording, result = record()
        x.normal_(), recording.replay()
        assert torch.equal(result, two_layers(x + 1, weight))
    signal.signal(signal.SIGINT, previous)
    assert place > 40


@pytest.mark.filterwarnings("ignore:a request may run past")
def test_rope_that_depends_on_length_runs_in_each_replay(replays):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = oracle.one_layer("youtu", rope_parameters=rope, max_position_embeddings=12)
    results = [together(each, oracle.prompts(3), [28]) for each in (replaying(model), oracle.exact(model).engine)]
    oracle.assert_same(*results)
    assert replays


def test_inductors_kernels_are_replayed_and_follow_the_weights(replays, monkeypatch):
    model = zoo.build("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    engine = oracle.exact(model, backend="cpu", compiler="inductor").engine
    assert_replays_alike(engine, model, replays)
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj.weight.data.neg_()
    assert_replays_alike(engine, model, replays)
    attention.o_proj.weight = torch.nn.Parameter(attention.o_proj.weight * 2)
    engine.release_cache()
    assert_replays_alike(engine, model, replays)
    assert oracle.exact(model, backend="cpu", compiler="inductor", cpu_graphs=False).engine.runner.graphs is None
    monkeypatch.setattr(Recording, "launch", lambda recording, kernel, *arguments: kernel(*arguments))
    with pytest.raises(mixpass.ConfigError, match="cpu_graphs=False"):
        oracle.exact(model, backend="cpu", compiler="inductor")
