"""`deterministic=True` with a GPU's defaults: Inductor's Triton code, the fp8 cache and CUDA graphs."""

import copy

import pytest
import torch

import mixpass
from tests import oracle
from tests.hf.support import experts_layer

MODELS = {"experts": experts_layer, "deepseek_v4": lambda: copy.deepcopy(oracle.smallest("deepseek_v4"))}


@pytest.mark.parametrize("name", MODELS)
def test_a_request_has_the_same_bits_alone_in_chunks_beside_another_and_prefilled(name):
    sizes = {"max_cache_tokens": 256, "max_running_requests": 2, "batch_max_tokens": 16}
    model = MODELS[name]().to("cuda", torch.bfloat16)
    engine = mixpass.compile(model, deterministic=True, enable_prefix_caching=False, **sizes).engine
    prompt, other = oracle.prompts(14, 9)
    ((tokens, alone),) = oracle.together(engine, [prompt], [3])
    _, (_, beside) = oracle.together(engine, [other, prompt], [4, 3])
    ((_, prefilled),) = oracle.together(engine, [prompt + tokens[:2]], [1])
    assert engine.runner.graphs and engine.stats.mixed_steps
    assert torch.equal(beside, alone) and torch.equal(prefilled[0], alone[2])
