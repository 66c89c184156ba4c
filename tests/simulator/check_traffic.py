"""What a step asks of the GPU, and when kernels compile."""

from collections import Counter

import pytest
import torch

import mixpass
from tests import oracle
from tests.hf.support import as_on_a_gpu, experts_layer
from tests.simulator import launches
from tests.simulator.count import count, dry, step_events, tally

ONE_EACH = {"copies": 1, "waits": 1}


@pytest.fixture(autouse=True)
def only_counted():
    with dry():
        yield


def engine_on_gpu(model):
    """With frozen weights, since the checksum that ends a call waits too."""
    options = {"max_cache_tokens": 2048, "batch_max_tokens": 150, "max_running_requests": 16}
    return mixpass.compile(model.to("cuda"), compiler="eager", assume_frozen_weights=True, **options).engine


def traffic(engine, *requests):
    """The copies to the device and the waits of each step that these requests take. A wait copies to the host."""
    steps = []
    for request in requests:
        engine.submit(max_new_tokens=2, **request)
    while engine.busy:
        kinds = Counter(event.kind for event in step_events(engine))
        assert not kinds["capture"]
        steps.append({"copies": kinds["copy"] - kinds["wait"], "waits": kinds["wait"]})
    return steps


def test_the_budgets_of_a_step():
    counts = count()
    decode, mixed = counts["decode"], counts["mixed"]
    assert decode["launches"] <= 100 and decode["per_layer"]["launches"] <= 24
    assert decode["host_calls"] <= 10 and decode["per_layer"]["host_calls"] == 0
    assert mixed["per_layer"]["host_calls"] <= 12
    assert decode["waits"] == mixed["waits"] == 1


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_step_has_one_copy_and_one_wait_and_compiles_nothing(name):
    layers = {"mlp_layer_types": ["sparse"]}
    if name == "deepseek_v4":
        layers = {"mlp_layer_types": ["moe"], "layer_types": ["compressed_sparse_attention"]}
    engine = engine_on_gpu(oracle.one_layer(name, **layers, index_topk=12))
    loaded = set(launches.loaded)
    step_events(engine, ([1, 2], {"max_new_tokens": 4}))
    # V4 saves a snapshot near the prompt's end, and sends the numbers of its pages for that.
    saving = {"copies": 3, "waits": 1} if name == "deepseek_v4" else ONE_EACH
    assert traffic(engine, {"token_ids": oracle.prompts(300)[0]}) == [ONE_EACH, saving, ONE_EACH, ONE_EACH]
    assert engine.stats.mixed_steps and launches.loaded == loaded


def test_fp8_experts_embeddings_and_sampling(monkeypatch):
    engine, ids = engine_on_gpu(as_on_a_gpu(experts_layer())), {"token_ids": [1, 2, 3]}
    monkeypatch.setattr(engine.runner, "takes_embeddings", lambda: True)
    embeddings = {"inputs_embeds": torch.zeros(3, 64, device="cuda")}
    alike = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "logprobs": 2}
    assert traffic(engine, ids | alike, embeddings | alike, ids | alike) == [ONE_EACH] * 2
    unlike = [alike, {"repetition_penalty": 1.2}, alike, {"min_new_tokens": 2, "eos_token_id": 9, "prompt_logprobs": 1}]
    assert traffic(engine, *(ids | each for each in unlike)) == [{"copies": 2, "waits": 1}] * 2


def test_seeded_sampling_takes_the_same_launches_for_any_batch():
    engine, tallies = engine_on_gpu(oracle.one_layer()), []
    for rows in 2, 16:
        settings = {"max_new_tokens": 2, "do_sample": True, "temperature": 0.7}
        step_events(engine, *(([1, 2], settings | {"seed": seed}) for seed in range(rows)))
        tallies.append(tally(step_events(engine)))
    assert tallies[0] == tallies[1] and tallies[0]["waits"] == 1
