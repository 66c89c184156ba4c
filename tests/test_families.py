"""Every transformers family with DeepSeek-style attention, against the unmodified model."""

import warnings

import pytest
import torch

from mixpass.runtime.accuracy import agreement, cached_logits
from tests import oracle, zoo

# Longer than every top-k (12), window (10) and compression ratio (4, 16) in the zoo. 7 and 13 divide none of them.
LENGTHS, NEW = (35, 28, 3, 41), 18
# These models are random, with sharpened attention. Where 12 keys are selected, one changed choice moves much of a row.
FP8_MAX_KL, FP8_MAX_KL_TOP_K = 0.02, 0.12
COUNT_PLACES = ("deepseek_v4", "dots3_note", "kimi_linear", "bailing_hybrid", "glm5_next")


@pytest.mark.parametrize("name", zoo.NAMES)
def test_family(name):
    model, batch = oracle.shared_model(name), oracle.prompts(*LENGTHS)
    expected = [oracle.greedy(model, prompt, NEW) for prompt in batch]

    for split, chunk, page_size in ((True, 7, 5), (False, 13, 16)):
        tight = {"max_cache_tokens": 80, "max_running_requests": 3, "page_size": page_size}
        engine = oracle.exact(model, backend="cpu", split_decode_attn=split, batch_max_tokens=chunk, **tight).engine
        oracle.assert_same(oracle.staggered(engine, batch, NEW), expected)
        assert engine.stats.mixed_steps and engine.stats.preemptions

    text = batch[0] + batch[3]
    with torch.no_grad():
        reference = model(torch.tensor([text]), use_cache=False).logits[0]
        torch.testing.assert_close(
            oracle.exact(model, backend="cpu")(torch.tensor([text])).logits[0], reference, atol=1e-4, rtol=0
        )
    runner = oracle.exact(model, backend="cpu", kv_cache_dtype="fp8", batch_max_tokens=29).engine.runner
    limit = FP8_MAX_KL_TOP_K if "index_topk" in zoo.CONFIGS[name] else FP8_MAX_KL
    for decode in (False, True):
        logits = torch.cat(list(cached_logits(runner, text, decode)))
        assert logits.isfinite().all() and 0 < agreement(reference, logits, text).kl < limit


@pytest.mark.parametrize("name", [name for name in ("deepseek_v32", "deepseek_v4") if name in zoo.NAMES])
def test_sparse_family_on_triton(name):
    model = zoo.build(name, **oracle.QUICKER.get(name, {})).to("cuda" if torch.cuda.is_available() else "cpu")
    oracle.assert_generates_alike(model, lengths=(4, 22), new=4, backend="triton", batch_max_tokens=13)
    prompt = oracle.prompts(22)[0]
    reference = oracle.greedy(model, prompt, 2)[1]
    logits = oracle.greedy(oracle.exact(model, backend="triton", kv_cache_dtype="fp8"), prompt, 2)[1]
    assert logits.isfinite().all() and torch.cosine_similarity(logits[0], reference[0], dim=0) > 0.9


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek_v3", {"attention_bias": True, "rope_interleave": False, "q_lora_rank": None}),
        ("deepseek_v2", {"q_lora_rank": 48, "first_k_dense_replace": 0, "topk_method": "group_limited_greedy"}),
        ("deepseek_v32", {"mlp_layer_types": ["dense"], "index_topk": 2048}),
    ],
)
def test_other_spellings(name, overrides):
    oracle.assert_generates_alike(oracle.one_layer(name, **overrides))


@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_gap_in_the_mask(name):
    """A batch's second turn has one: the padding after the first turn's shorter answers."""
    model, ids = oracle.shared_model(name), torch.tensor(oracle.prompts(21))
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    settings["attention_mask"] = (torch.arange(21) != 17).long()[None]
    fast = oracle.exact(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = fast.generate(ids, **settings).logits
    torch.testing.assert_close(actual, model.generate(ids, **settings).logits, atol=1e-4, rtol=0)
    on_the_engine = not any("a gap between tokens" in str(each.message) for each in caught)
    assert on_the_engine == (name not in COUNT_PLACES) == bool(fast.engine.stats.steps)
