"""SamplingSettings that transformers would take in silence, or fail on late."""

import numpy as np
import pytest
import torch

import mixpass
from tests import oracle

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def fast():
    return oracle.exact(oracle.shared_model("deepseek_v3"), max_running_requests=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_sample": True, "top_p": 2.0}, "top_p"),
        ({"do_sample": "no"}, "do_sample"),
        ({"negative_prompt_ids": torch.tensor([PROMPT])}, "guidance_scale"),
        ({"generation_config": {"max_new_tokens": 1}}, "must be a GenerationConfig"),
        ({"assistant_model": "small"}, "must be a Module"),
        ({"token_ids": None, "inputs_embeds": np.zeros((3, 64))}, "must be a Tensor"),
        ({"token_ids": torch.tensor([PROMPT])}, "each row"),
    ],
)
def test_refused(fast, settings, message):
    with pytest.raises(mixpass.RequestError, match=message):
        fast.engine.submit(**{"token_ids": PROMPT, "max_new_tokens": 2} | settings)


def test_numpy_integers_are_whole_numbers(fast):
    settings = {"max_new_tokens": 4, "do_sample": True}
    plain, numpy = (fast.engine.submit(PROMPT, seed=kind(1), logprobs=kind(2), **settings) for kind in (int, np.int64))
    assert list(plain.stream()) == list(numpy.stream()) and len(numpy.top_logprobs[0]) == 2


def test_a_batch_names_its_bad_prompt(fast):
    with pytest.raises(mixpass.RequestError, match=r"inputs\[1\].*999"):
        fast.generate_batch([PROMPT, [999]], max_new_tokens=2)


def test_a_callback_that_would_wait_for_its_own_call(fast):
    def processor(ids, scores):
        fast.generate(ids[:1], max_new_tokens=1)
        return scores

    with pytest.raises(mixpass.MixpassError, match="a callback cannot generate"):
        fast.generate(torch.tensor([PROMPT] * 2), max_new_tokens=3, logits_processor=[processor])
    assert fast.engine.stats.used_pages == 0
