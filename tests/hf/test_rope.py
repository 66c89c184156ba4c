"""Rope that depends on length follows each request's own length, never a neighbour's."""

import copy

import pytest
import torch

from tests import oracle

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 5.0, 7.0],
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e2, "factor": 8.0}


@pytest.mark.parametrize(("rope", "context"), [(LONGROPE, 64), (DYNAMIC, 16)], ids=["longrope", "dynamic"])
@pytest.mark.filterwarnings("ignore")
def test_requests_on_both_sides_of_the_threshold(rope, context):
    model = oracle.one_layer(rope_parameters=dict(rope), max_position_embeddings=context)
    batch = oracle.prompts(25, 3, 12, 16, 17)  # past it from the start, never, and from some new token on
    expected = [oracle.greedy(copy.deepcopy(model), prompt, 9) for prompt in batch]
    oracle.greedy(model, oracle.prompts(60)[0], 1)  # leaves frequencies for another length in the model
    before = copy.deepcopy(dict(model.named_buffers()))

    engine = oracle.exact(model, batch_max_tokens=7, page_size=4, max_cache_tokens=56).engine
    oracle.assert_same(oracle.staggered(engine, batch, 9), expected)
    assert engine.stats.preemptions
    torch.testing.assert_close(dict(model.named_buffers()), before, atol=0, rtol=0)


def test_a_prefix_is_not_shared_across_the_threshold():
    model = oracle.one_layer(rope_parameters=dict(LONGROPE), max_position_embeddings=64)
    (long,) = oracle.prompts(24)
    fast = oracle.exact(model, enable_prefix_caching=True, page_size=4)
    runs = [[oracle.greedy(twin, prompt, 2) for prompt in (long[:12], long, long[:20])] for twin in (fast, model)]
    oracle.assert_same(*runs)
    assert fast.engine.stats.prefix_hit_tokens == 16
