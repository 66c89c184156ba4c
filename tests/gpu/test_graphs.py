"""The logic of CUDA graphs. On a CPU, a replay calls the captured Python: only its buffers' contents are new."""

import warnings

import pytest
import torch

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.runtime.execution import cuda_graphs, piecewise, replays
from mixpass.runtime.execution.graph_pool import GraphPool, rows_bucket, rows_buckets
from tests import oracle, zoo
from tests.hardware import DEVICE, model_on_device
from tests.hf import released
from tests.oracle import together


class Graphs:
    """Counts captures and replays. `spoil(number, replay)` may stand in for the replay of each capture."""

    def __init__(self):
        self.captures, self.replays, self.spoil = 0, 0, lambda number, replay: replay

    def capture(self, real, pool, work):
        replay, nbytes = real(pool, work)
        replay, self.captures = self.spoil(self.captures, replay), self.captures + 1

        def counted():
            self.replays += 1
            replay()

        return counted, nbytes


@pytest.fixture
def graphs(monkeypatch):
    seen, real = Graphs(), GraphPool.capture
    monkeypatch.setattr(replays, "LEAST_CONTEXT", 8)
    monkeypatch.setattr(piecewise, "MOST_TOKENS", 12)
    if DEVICE == "cpu":
        real = lambda pool, work: (work, 0)  # noqa: E731
        monkeypatch.setattr(GraphPool, "__init__", lambda *_: None)
        monkeypatch.setattr(cuda_graphs, "_obstacle", lambda *_: None)
    monkeypatch.setattr(GraphPool, "capture", lambda *given: seen.capture(real, *given))
    return seen


def with_graphs(model, **options):
    backend = "triton" if DEVICE == "cuda" else "reference"
    defaults = {"backend": backend, "cuda_graphs": True, "max_cache_tokens": 256, "max_running_requests": 4}
    return oracle.exact(model, **defaults | options)


def assert_answers(engine, model, lengths, new, run=together):
    batch = oracle.prompts(*lengths)
    each = [new] * len(batch) if isinstance(new, int) else new
    expected = [oracle.greedy(model, *case) for case in zip(batch, each, strict=True)]
    oracle.assert_same(run(engine, batch, new), expected)


@pytest.mark.parametrize(("name", "page_size"), [("deepseek_v32", 5), ("deepseek_v4", 8)])
def test_padded_replays_give_the_models_logits(graphs, name, page_size):
    """Requests end one by one, and outgrow top-k, windows, groups and buckets of context on the way."""
    model = model_on_device(name)
    engine = with_graphs(model, page_size=page_size, batch_max_tokens=11).engine
    captures, graphs.replays = graphs.captures, 0
    assert_answers(engine, model, (2, 14, 9), (9, 5, 8))
    assert graphs.captures == captures and graphs.replays > engine.stats.steps and engine.stats.mixed_steps


def test_stale_padding_and_steps_too_long_for_graphs(graphs):
    model = model_on_device("deepseek_v3")
    engine = with_graphs(model).engine
    for buffer in engine.runner.graphs._pieces._buffers:
        if buffer.is_floating_point():
            buffer.fill_(torch.nan)
    assert_answers(engine, model, (3, 13, 5), 3, oracle.staggered)


@pytest.mark.filterwarnings("ignore:a request may run past")
@pytest.mark.parametrize("name", ["kimi_linear", "youtu"])
def test_host_calls_run_between_the_pieces(graphs, name):
    """A recurrent layer, and rope that depends on length."""
    rope = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    model = oracle.one_layer(name, **rope).to(DEVICE) if name == "youtu" else model_on_device(name)
    engine, graphs.replays = with_graphs(model).engine, 0
    assert_answers(engine, model, (5, 3, 2), 5, oracle.staggered)
    assert graphs.replays >= 2 * engine.stats.steps


def test_the_pieces_buffers_do_not_grow_with_depth(graphs):
    models = (zoo.build("youtu", num_hidden_layers=depth).to(DEVICE) for depth in (3, 5))
    shallow, deep = (with_graphs(model).engine.runner.graphs._pieces.plan for model in models)
    assert (len(shallow.pieces), len(deep.pieces)) == (4, 6) and shallow.buffers == deep.buffers


def test_a_missing_graph_is_captured_only_when_no_request_waits(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "USUAL_CONTEXT", 8)
    model = oracle.one_layer().to(DEVICE)
    fast = with_graphs(model, enable_prefix_caching=True, page_size=4)
    engine, captures = fast.engine, graphs.captures
    assert_answers(engine, model, [9], [3])
    assert graphs.captures == captures
    for _ in range(3):
        engine.step()
    assert graphs.captures == captures + 1
    graphs.replays = 0
    assert_answers(engine, model, [9], [3])  # from cached pages, which the capture must have left alone
    assert graphs.replays == 2 + 1 + 1 and engine.stats.prefix_hit_tokens
    oracle.greedy(fast, oracle.prompts(16)[0], 2)
    assert graphs.captures == captures + 2


def test_packed_weights(graphs, tmp_path):
    """The graphs go on reading the up-projection, which is dequantized once, in a second call."""
    twin = released.release(oracle.shared_model("deepseek_v3"), tmp_path / "fp8", *released.RELEASES["fp8"][1:])
    engine, captures = with_graphs(load_model(tmp_path / "fp8", device_map=DEVICE)).engine, graphs.captures
    for _ in range(2):
        assert_answers(engine, twin.to(DEVICE), (2, 3), (2, 2))
        engine.step()
    assert graphs.captures == captures


def test_graphs_outlive_a_call_but_not_their_weights_or_caches(graphs):
    model = oracle.one_layer().to(DEVICE)
    engine, up = with_graphs(model).engine, model.model.layers[0].self_attn.kv_b_proj

    def replays_in_a_call():
        graphs.replays = 0
        assert_answers(engine, model, [3], [2])
        return graphs.replays

    assert replays_in_a_call() == 2 + 1  # the pieces around attention, and then a whole step
    up.weight.data.neg_()
    assert replays_in_a_call() == 2 + 1
    engine.release_cache()
    assert replays_in_a_call() == 2 + 2
    up.weight = torch.nn.Parameter(up.weight * 2)
    assert replays_in_a_call() == 0
    for _ in range(4):
        engine.step()
    assert replays_in_a_call() == 2 + 1


def test_an_idle_engine_leaves_a_released_cache_alone(graphs):
    model = oracle.one_layer().to(DEVICE)
    engine, norm = with_graphs(model).engine, model.model.norm
    norm.weight = torch.nn.Parameter(norm.weight * 2)
    assert_answers(engine, model, [3], [2])
    engine.release_cache()
    assert not any(engine.use_idle_time() for _ in range(3)) and not engine.runner.memory._caches


def test_memory_may_be_limited_in_inference_mode(graphs):
    model = oracle.one_layer().to(DEVICE)
    engine = with_graphs(model).engine
    with torch.inference_mode():
        engine.limit_memory(0.5)
    assert_answers(engine, model, [3], [2])


def stale(replay):
    """It runs only once, as if its inputs were part of the graph."""
    runs = [replay]
    return lambda: runs and runs.pop()()


def fails(replay):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("spoil", "first", "words"),
    [(stale, 0, "piecewise step differ"), (stale, 10, "decode step differ"), (fails, 3, "not permitted")],
)
def test_graphs_that_fail_the_warm_up_are_not_used(graphs, spoil, first, words):
    """The first ten captures are two pieces for each of five sizes."""
    model = oracle.one_layer().to(DEVICE)
    graphs.spoil = lambda number, replay: spoil(replay) if number >= first else replay
    with pytest.warns(UserWarning, match=f"{words}.*runs without them"):
        engine = with_graphs(model, cuda_graphs="auto").engine
    graphs.replays = graphs.captures = 0
    engine.limit_memory(0.5)
    assert_answers(engine, model, [3], [2])
    assert engine.runner.graphs is None and not graphs.replays
    with pytest.raises(mixpass.ConfigError, match=words):
        with_graphs(model)


@pytest.mark.parametrize("sizes", [{"max_running_requests": 1}, {"page_size": 1, "max_cache_tokens": 5}], ids=str)
def test_the_warm_up_fits_a_small_engine(graphs, sizes):
    model = oracle.one_layer().to(DEVICE)
    assert_answers(with_graphs(model, **sizes).engine, model, [2], [3])


def test_what_is_computed_from_weights_is_renewed_where_the_graphs_read_it(graphs):
    held, weights = with_graphs(oracle.one_layer().to(DEVICE)).engine.runner.graphs, [torch.ones(3, device=DEVICE)]
    (first,) = held.rebind(weights, [(weights[0] * 2).expand(2, 3)])
    (second,) = held.rebind(weights, [(weights[0] * 5).expand(2, 3)])
    assert second.data_ptr() == first.data_ptr() and (second == 5).all()


def test_buckets():
    assert rows_buckets(100) == [100, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1]
    assert all(rows <= rows_bucket(rows, 300) for rows in range(1, 301))


def test_graphs_off_a_gpu_are_refused_if_they_are_asked_for_and_else_not_mentioned():
    with pytest.raises(mixpass.ConfigError, match='needs a model on a GPU and backend="triton"'):
        oracle.exact(oracle.one_layer(), cuda_graphs=True)
    with warnings.catch_warnings(action="error"):
        assert oracle.exact(oracle.one_layer()).engine.options.cuda_graphs == "auto"
