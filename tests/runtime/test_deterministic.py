"""`deterministic=True`: one request's logits, bit for bit, under everything that can differ around it."""

import copy

import pytest
import torch

import mixpass
from tests import oracle, zoo
from tests.hf.support import experts_layer
from tests.runtime.support import drain, prompt

pytestmark = pytest.mark.filterwarnings("ignore:a request may run past")
# Few tokens are allowed, so that some drafts are right. The prompt is longer than a tile of keys.
SETTINGS = {"suppress_tokens": list(range(2, zoo.VOCAB)), "output_logits": True}
SETTINGS |= {"do_sample": True, "temperature": 99.0, "seed": 0}
PROMPT, NEW = prompt(81), 12


def answer(engine, ids=PROMPT, beside=(), **settings):
    """The request runs among others, which arrive before it and after it."""
    for length in beside[:1]:
        engine.submit(prompt(length, seed=1), max_new_tokens=3 * NEW)
        engine.step()
    request = engine.submit(ids, max_new_tokens=len(PROMPT) + NEW - len(ids), **SETTINGS, **settings)
    for length in beside[1:]:
        engine.submit(prompt(length, seed=2), max_new_tokens=3)
    drain(engine)
    return request


def variations(model, alone, **options):
    """Each one's name, and the request under it."""

    def engine(**own):
        return mixpass.compile(model, **{"max_cache_tokens": 16384} | options | own).engine

    usual = engine(page_size=8)
    yield "neighbours", answer(usual, beside=(100, 3, 20))
    yield "a prefix hit and drafts", (hit := answer(usual, prompt_lookup_num_tokens=3))
    assert hit.cached_tokens and 0 < usual.stats.accepted_draft_tokens < usual.stats.draft_tokens
    usual.reset_prefix_cache()
    yield "prefilled, not decoded", answer(usual, alone.ids[:-1])
    yield "chunks, with no split", answer(engine(batch_max_tokens=13, split_decode_attn=False), beside=(2,))
    small = engine(page_size=3, max_cache_tokens=96, enable_prefix_caching=False)
    yield "preemption", answer(small, beside=(9,))
    assert small.stats.preemptions
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        usual.reset_prefix_cache()
        yield "threads", answer(usual)
    finally:
        torch.set_num_threads(threads)


def differing(model, **options):
    alone = answer(mixpass.compile(model, **options).engine)
    last = {name: torch.stack(request.logits) for name, request in variations(model, alone, **options)}
    return [name for name, own in last.items() if not torch.equal(own, torch.stack(alone.logits[-len(own) :]))]


def packed(folder):
    sizes = {"moe_intermediate_size": 32, "kv_lora_rank": 32, "q_lora_rank": 32}
    experts_layer(**sizes).to(torch.bfloat16).save_pretrained(folder)
    return mixpass.load(folder, weights="int4", compiler="eager").engine.model


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        ("deepseek_v32", torch.float32, "cpu"),
        ("deepseek_v4", torch.float32, "cpu"),
        ("kimi_linear", torch.float32, "cpu"),
        ("deepseek_v32", torch.bfloat16, "reference"),
    ],
)
def test_each_kind_of_attention(name, dtype, backend, free_drafts):
    model = copy.deepcopy(oracle.smallest(name)).to(dtype)
    assert not differing(model, deterministic=True, compiler="eager", backend=backend)


def test_packed_experts_with_every_default(tmp_path, free_drafts):
    assert not differing(packed(tmp_path), deterministic=True)


def test_complex_rope_with_inductor():
    """Its scale of 1 is an op that Inductor drops, which leaves a strided view as a subgraph's result."""
    options = {"deterministic": True, "backend": "cpu", "compiler": "inductor"}
    oracle.assert_generates_alike(oracle.one_layer("deepseek_v2"), **options)


def test_the_bits_differ_without_it(free_drafts):
    assert {"prefilled, not decoded", "chunks, with no split"} <= set(differing(experts_layer(), compiler="eager"))


def test_it_is_still_the_model_s_answer():
    oracle.assert_generates_alike(oracle.smallest("deepseek_v4"), deterministic=True, backend="cpu")


def test_a_model_that_breaks_it_is_refused(monkeypatch):
    monkeypatch.setattr("mixpass.runtime.execution.runner.INVARIANT", "")
    with pytest.raises(mixpass.UnsupportedModelError, match="change with the batch"):
        mixpass.compile(experts_layer(), deterministic=True, compiler="eager")
