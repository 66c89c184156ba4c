"""Without a GPU, a replay calls the captured step again: its host values are fixed, and only its buffer is new."""

import gc
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.runtime.execution import cuda_recorder, replays
from tests import oracle, zoo
from tests.hardware import DEVICE, model_on_device
from tests.hf import released
from tests.oracle import together


class PythonPool:
    def __init__(self, device):
        pass

    def capture(self, step):
        step()
        return step, 0


@pytest.fixture
def captures(monkeypatch):
    """Grows with each graph that is captured."""
    seen = []
    monkeypatch.setattr(replays, "LEAST_CONTEXT", 8)
    monkeypatch.setattr(cuda_recorder, "USUAL_CONTEXT", 0)
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_recorder, "GraphPool", PythonPool)
        monkeypatch.setattr(cuda_recorder, "check_device", lambda *_: None)
    capture = cuda_recorder.GraphPool.capture
    monkeypatch.setattr(cuda_recorder.GraphPool, "capture", lambda *arguments: seen.append(1) or capture(*arguments))
    return seen


def with_graphs(model, **options):
    backend = "triton" if DEVICE == "cuda" else "reference"
    return oracle.exact(model, **{"backend": backend, "cuda_graphs": True, "max_cache_tokens": 1024} | options)


@pytest.mark.parametrize(("name", "page_size"), [("deepseek_v32", 5), ("deepseek_v4", 8)])
def test_padded_replays_give_the_models_logits(captures, name, page_size):
    """Requests end one by one, and outgrow top-k, windows, groups and buckets of context on the way."""
    model, batch, new = model_on_device(name), oracle.prompts(2, 9, 5, 14, 1), (23, 22, 21, 4, 9)
    engine = with_graphs(model, page_size=page_size).engine
    expected = [oracle.greedy(model, *case) for case in zip(batch, new, strict=True)]
    oracle.assert_same(together(engine, batch, new), expected)
    assert 3 <= len(captures) <= engine.stats.steps / 3


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_no_request_of_a_usual_size_waits_for_a_capture(captures, monkeypatch, name):
    monkeypatch.setattr(cuda_recorder, "USUAL_CONTEXT", 32)
    model, batch, new = model_on_device(name), oracle.prompts(2, 9, 14), (20, 4, 9)
    engine = with_graphs(model, cuda_graphs="auto", max_running_requests=3).engine
    assert len(captures) == 3 * 3  # of 1, 2 and 3 rows, and of 8, 16 and 32 tokens
    expected = [oracle.greedy(model, *case) for case in zip(batch, new, strict=True)]
    oracle.assert_same(together(engine, batch, new), expected)
    assert len(captures) == 3 * 3


def test_packed_weights(captures, tmp_path):
    """The graphs go on reading the up-projection, which is widened once, in a second call."""
    twin = released.release(oracle.shared_model("deepseek_v3"), tmp_path / "fp8", *released.RELEASES["fp8"][1:])
    engine, batch, new = (
        with_graphs(load_model(tmp_path / "fp8", device_map=DEVICE)).engine,
        oracle.prompts(2, 3),
        (4, 4),
    )
    expected = [oracle.greedy(twin.to(DEVICE), *case) for case in zip(batch, new, strict=True)]
    for _ in range(2):
        oracle.assert_same(together(engine, batch, new), expected)
    assert len(captures) == 1


def test_padding_on_the_triton_kernels_and_the_fp8_cache(captures):
    model, batch, new = oracle.one_layer().to(DEVICE), oracle.prompts(3, 5, 1), (3, 3, 3)
    options = {"backend": "triton", "kv_cache_dtype": "fp8", "page_size": 4}
    engines = [with_graphs(model, cuda_graphs=choice, **options).engine for choice in (True, False)]
    for engine in engines:
        for cache in engine.runner.memory.caches:
            cache.fill_(0xFF)
    for (tokens, logits), expected in zip(*(together(engine, batch, new) for engine in engines), strict=True):
        assert tokens == expected[0] and torch.cosine_similarity(logits, expected[1]).min() > 0.999
    for cache in engines[0].runner.memory.caches:
        assert (cache != 0xFF).any(dim=1).sum() == sum(map(len, batch)) + 2 * len(batch)
    assert len(captures) == 1


def test_graphs_outlive_a_call_but_not_their_weights_or_caches(captures):
    model, batch = oracle.one_layer().to(DEVICE), oracle.prompts(3)
    engine, up = with_graphs(model).engine, model.model.layers[0].self_attn.kv_b_proj

    def captures_in_a_call():
        captures.clear()
        oracle.assert_same(together(engine, batch, [4]), [oracle.greedy(model, batch[0], 4)])
        return len(captures)

    assert captures_in_a_call() == 1
    up.weight.data.neg_()
    assert captures_in_a_call() == 0
    up.weight = torch.nn.Parameter(up.weight * 2)
    assert captures_in_a_call() == 1
    engine.release_cache()
    assert captures_in_a_call() == 1


def test_what_is_computed_from_weights_is_renewed_where_the_graphs_read_it(captures):
    held, weights = with_graphs(model_on_device("deepseek_v32")).engine.runner.graphs, [torch.ones(3, device=DEVICE)]
    (first,) = held.rebind(weights, [(weights[0] * 2).expand(2, 3)])
    (second,) = held.rebind(weights, [(weights[0] * 5).expand(2, 3)])
    assert second.data_ptr() == first.data_ptr() and (second == 5).all()


def test_a_capture_runs_without_the_collector_and_leaves_its_stream_if_it_fails(monkeypatch):
    streams, seen = [], []

    @contextmanager
    def stream(own):
        streams.append(own)
        try:
            yield
        finally:
            streams.pop()

    @contextmanager
    def graph(*_, **__):
        yield
        raise RuntimeError(f"invalidated, inside {len(streams)} stream")

    monkeypatch.setattr(cuda_recorder, "torch", Mock(cuda=Mock(device=nullcontext, stream=stream, graph=graph)))
    monkeypatch.setattr(cuda_recorder.GraphPool, "_driver_bytes", lambda pool: 0)
    with pytest.raises(RuntimeError, match="inside 1 stream"):
        cuda_recorder.GraphPool("cuda").capture(lambda: seen.append(gc.isenabled()))
    assert seen == [False, False] and gc.isenabled()


def test_buckets():
    assert sorted(set(map(cuda_recorder.rows_bucket, range(1, 97)))) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96]
    assert all(rows <= cuda_recorder.rows_bucket(rows) for rows in range(1, 300))


def test_graphs_are_refused_where_they_cannot_hold():
    with pytest.raises(mixpass.ConfigError, match='needs a model on a GPU and backend="triton"'):
        oracle.exact(oracle.shared_model("deepseek_v3"), cuda_graphs=True)
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = zoo.build("youtu", num_hidden_layers=1, rope_parameters=rope)
    with pytest.raises(mixpass.ConfigError, match="rope, which depends on length"):
        oracle.exact(model, cuda_graphs=True)
    with pytest.warns(UserWarning, match="rope, which depends on length.*runs without graphs") as caught:
        oracle.assert_generates_alike(model, cuda_graphs="auto")
    assert sum("graphs" in str(each.message) for each in caught) == 1
