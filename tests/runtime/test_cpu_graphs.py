"""Replayed decode steps on a CPU. The eager subgraphs stand in for Inductor's, but in the last test."""

import pytest
import torch

import mixpass
from mixpass.runtime.execution import cpu_graphs, graphs
from mixpass.runtime.execution.tape import Tape
from tests import oracle, zoo
from tests.gpu.test_graphs import together


@pytest.fixture
def replays(monkeypatch):
    """Grows with each replay."""
    seen, replay = [], Tape.replay
    monkeypatch.setattr(graphs, "LEAST_CONTEXT", 8)
    monkeypatch.setattr(cpu_graphs.CpuGraphs, "steps_before_recording", 0)
    monkeypatch.setattr(Tape, "replay", lambda tape: seen.append(tape) or replay(tape))
    return seen


def replaying(model, **options):
    engine = oracle.exact(model, backend="cpu", **options).engine
    runner = engine.runner
    runner.graphs = cpu_graphs.CpuGraphs(runner.program, runner.options, runner.memory, runner.device, 512)
    return engine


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
    monkeypatch.setattr(Tape, "following", lambda tape, subgraph: subgraph)
    with pytest.raises(mixpass.ConfigError, match="cpu_graphs=False"):
        oracle.exact(model, backend="cpu", compiler="inductor")
