"""Settings that transformers would take in silence, or fail on late."""

import contextlib
import inspect
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import mixpass
from mixpass.runtime import sampler
from mixpass.runtime.intake import make_request
from tests import oracle
from tests.runtime import support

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
        ({"bad_words_ids": [[5, None]]}, "bad_words_ids must hold whole token ids"),
        ({"eos_token_id": [1.5]}, "eos_token_id must hold whole token ids"),
        ({"do_sample": True, "top_k": 10**4300}, "top_k is over the limit"),
        ({"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[999]])}, "negative_prompt_ids holds token id"),
        ({"guidance_scale": 2.0, "negative_prompt_ids": [[1]]}, "negative_prompt_ids must be a tensor"),
        ({"guidance_scale": 2.0, "negative_prompt_ids": torch.ones(2, 1).long()}, "one row"),
        ({"token_ids": None, "inputs_embeds": torch.empty(3, 64, device="meta")}, "on meta"),
        ({"seed": 10**4300}, "seed is over the limit"),
        ({"bad_words_ids": [[1, 2]] * 4097}, "several tokens in bad_words_ids is over the limit"),
        ({"suppress_tokens": [1] * (2**18 + 1)}, "suppress_tokens is over the limit"),
        ({"stop_strings": ["a" * 1000] * 9}, "longest's length is over the limit"),
        ({"encoder_no_repeat_ngram_size": 10**12}, "ngram_size is over the limit"),
        ({"logprobs": 100, "max_new_tokens": 2**18}, "times the tokens that they cover"),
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


def test_a_callback_can_generate_while_its_own_call_fills_the_engine(fast):
    def processor(ids, scores):
        return scores.scatter(1, model.generate(ids, max_new_tokens=1)[:, -1:], -math.inf)

    settings = {"inputs": torch.tensor([PROMPT] * 2), "max_new_tokens": 3, "logits_processor": [processor]}
    model = oracle.shared_model("deepseek_v3")
    expected, model = model.generate(**settings), fast
    with pytest.warns(UserWarning, match="one of its own callbacks"):
        assert torch.equal(fast.generate(**settings), expected)
    assert fast.engine.stats.used_pages == 0


ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 0.5, 1.5, 1e300, 10**30, 10**4300]
ODD_VALUES += [math.nan, math.inf, "", "a", b"a", object()]
ODD_VALUES += [[], [1], [1.5], [None], [-1], [10**30], [[]], [[1, 2]], [[5, None]], [[[1], 2.0]], (2, 1.5), ["a"], {}]
ODD_VALUES += [{(1,): 2.0}, {"a": 1}, {1}, np.int64(2), np.ones((2, 2)), torch.tensor(2), torch.tensor([[1]])]
CALLBACKS = {"streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}


@pytest.mark.filterwarnings("ignore")
def test_whatever_a_request_holds_it_fails_alone():
    """Each setting gets odd values, beside another odd setting half of the time."""
    draw, engine = random.Random(0), support.new_engine(batch_max_tokens=256)
    keywords = [name for name, each in inspect.signature(make_request).parameters.items() if each.default is None]
    names = sorted({*keywords, *vars(transformers.GenerationConfig())} - CALLBACKS)
    neighbour, accepted = engine.submit(PROMPT, max_new_tokens=12), []
    for name in names:
        for value in draw.sample(ODD_VALUES, 12):
            settings = {"token_ids": PROMPT, "max_new_tokens": 3, "do_sample": draw.random() < 0.5, name: value}
            settings |= {draw.choice(names): draw.choice(ODD_VALUES)} if draw.random() < 0.5 else {}
            with contextlib.suppress(mixpass.RequestError):
                accepted.append((settings, engine.submit(**{"tokenizer": support.tokenizer()} | settings)))
    support.drain(engine)
    assert neighbour.tokens == support.expected(PROMPT, max_new_tokens=12) and len(accepted) > len(names)
    late = [(list(settings), each.error) for settings, each in accepted if each.error]
    assert [each for each in late if not isinstance(each[1], mixpass.MixpassError)] == []


def test_a_draw_that_raises_ends_only_its_own_request(monkeypatch):
    def unlucky(scores, noise):
        if scores.isinf().any():
            raise OverflowError("unlucky")
        return draw(scores, noise)

    engine, draw, settings = support.new_engine(), sampler._by_blocks, {"top_k": 0, "max_new_tokens": 3, "logprobs": 2}
    alone = engine.submit(PROMPT, do_sample=True, seed=1, **settings)
    support.drain(engine)
    monkeypatch.setattr(sampler, "_by_blocks", unlucky)
    bad, good = (engine.submit(PROMPT, do_sample=True, seed=1, **settings | {"top_k": k}) for k in (5, 0))
    support.drain(engine)
    assert (type(bad.error), good.tokens) == (OverflowError, alone.tokens)
    assert good.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_a_streamer_that_waits_holds_up_no_other_call():
    fast, waiting, resume = oracle.exact(oracle.shared_model("deepseek_v3")), threading.Event(), threading.Event()
    streamer = Mock(put=lambda tokens: tokens.ndim == 1 and (waiting.set(), resume.wait(60)))
    with ThreadPoolExecutor(2) as pool:
        held = pool.submit(fast.generate, torch.tensor([PROMPT]), max_new_tokens=3, do_sample=True, streamer=streamer)
        assert waiting.wait(60)
        try:
            pool.submit(fast.generate, torch.tensor([PROMPT]), max_new_tokens=2).result(timeout=30)
        finally:
            resume.set()
    assert held.result().shape[1] == len(PROMPT) + 3


def test_a_criterion_that_would_wait_for_its_own_call(fast):
    def criterion(ids, scores):
        fast.generate(ids[:1], max_new_tokens=1)

    with pytest.raises(mixpass.MixpassError, match="a callback cannot generate"):
        fast.generate(torch.tensor([PROMPT] * 2), max_new_tokens=3, do_sample=True, stopping_criteria=[criterion])
    assert fast.engine.stats.used_pages == 0
