"""Every transformers family with DeepSeek-style attention, against the unmodified model."""

import copy
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers

from mixpass.ops import plan
from mixpass.runtime.accuracy import agreement, cached_logits
from tests import oracle, zoo
from tests.hardware import DEVICE

# Longer than every top-k (12), window (10) and compression ratio (4, 16) in the zoo. 7 and 13 divide none of them.
LENGTHS, NEW = (35, 28, 3, 41), 18
# These models are random, with sharpened attention. Where 12 keys are selected, one changed choice moves much of a row.
FP8_MAX_KL, FP8_MAX_KL_TOP_K = 0.02, 0.12
COUNT_PLACES = ("deepseek_v4", "dots3_note", "kimi_linear", "bailing_hybrid", "glm5_next")
COUNT_PLACES += ("kolibri1_1", "minimax_m3_vl")


def assert_a_gap_in_the_mask_is_kept(model, on_the_engine):
    """A batch's second turn has one: the padding after the first turn's shorter answers."""
    fast, ids = oracle.exact(model), torch.tensor(oracle.prompts(21))
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    settings["attention_mask"] = (torch.arange(21) != 17).long()[None]
    with nullcontext() if on_the_engine else pytest.warns(UserWarning, match="a gap between tokens"):
        actual = fast.generate(ids, **settings).logits
    torch.testing.assert_close(actual, model.generate(ids, **settings).logits, atol=1e-4, rtol=0)
    assert bool(fast.engine.stats.steps) == on_the_engine


@pytest.mark.parametrize("name", zoo.NAMES)
def test_family(name):
    model, batch = oracle.shared_model(name), oracle.prompts(*LENGTHS)
    expected = [oracle.greedy(model, prompt, NEW) for prompt in batch]

    for split, chunk, page_size in ((True, 7, 5), (False, 13, 16)):
        tight = {"max_cache_tokens": 80, "max_running_requests": 3, "page_size": page_size}
        engine = oracle.exact(model, backend="cpu", split_decode_attn=split, batch_max_tokens=chunk, **tight).engine
        oracle.assert_same(oracle.staggered(engine, batch, NEW), expected)
        assert engine.stats.mixed_steps and engine.stats.preemptions
    code = "".join(subgraph.code for subgraph in engine.runner.program.partition.subgraphs)
    has_experts = any(path.endswith("experts.down_proj") for path, _ in model.named_parameters())
    assert ("fused_experts" in code) == has_experts and "routed_matmul" not in code

    text = batch[0] + batch[3]
    with torch.no_grad():
        reference = model(torch.tensor([text]), use_cache=False).logits[0]
        torch.testing.assert_close(
            oracle.exact(model, backend="cpu")(torch.tensor([text])).logits[0], reference, atol=1e-4, rtol=0
        )
    engine = oracle.exact(model, backend="cpu", kv_cache_dtype="fp8", batch_max_tokens=29).engine
    limit = FP8_MAX_KL_TOP_K if any(key.startswith("index_topk") for key in zoo.CONFIGS[name]) else FP8_MAX_KL
    for decode in (False, True):
        logits = torch.cat(list(cached_logits(engine, text, decode)))
        assert logits.isfinite().all() and 0 < agreement(reference, logits, text).kl < limit
    assert_a_gap_in_the_mask_is_kept(model, on_the_engine=name not in COUNT_PLACES)


@pytest.mark.parametrize("name", [name for name in ("deepseek_v32", "deepseek_v4") if name in zoo.NAMES])
def test_sparse_family_on_triton(name):
    """One layer, so that no rounding of an earlier layer's output can flip an fp8 value."""
    model = oracle.smallest(name) if DEVICE == "cpu" else copy.deepcopy(oracle.smallest(name)).to(DEVICE)
    oracle.assert_generates_alike(model, lengths=(4, 22), new=4, backend="triton", batch_max_tokens=13)
    on_fp8 = (oracle.exact(model, backend=backend, kv_cache_dtype="fp8") for backend in ("triton", "reference"))
    oracle.assert_same(*([oracle.greedy(fast, oracle.prompts(22)[0], 3)] for fast in on_fp8))


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "kimi_linear"])
def test_the_default_compiler(name):
    fast = oracle.assert_generates_alike(oracle.smallest(name), new=12, backend="cpu", compiler="inductor")
    assert fast.engine.stats.mixed_steps


@pytest.mark.parametrize("name", ["deepseek_v4"])
def test_a_window_layer_attends_in_the_models_dtype(name):
    """V4 normalises and turns its keys in fp32, and only then rounds them."""
    layers = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    config = oracle.one_layer(name, **layers).config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    assert [cache.dtype for cache in oracle.exact(model).engine.runner.program.caches] == [torch.bfloat16]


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


def test_every_installed_family_is_tested():
    """Its config has a latent, compressors or an indexer, or it takes a config that has for its text model."""
    folder = Path(transformers.__file__).parent / "models"
    sources = {path.parent.name: path.read_text("utf-8") for path in folder.glob("*/configuration_*.py")}
    found = {name for name, text in sources.items() if re.search("kv_lora_rank|compress_rates|index_topk", text)}
    found |= {name for name, text in sources.items() if found & set(re.findall(r'model_type="(\w+)"', text))}
    assert found == set(zoo.NAMES)
    table = (Path(__file__).parents[1] / "docs/families.md").read_text("utf-8")
    assert [name for name in found if f"`{name}`" not in table] == []


@pytest.mark.parametrize("name", zoo.ORDINARY)
def test_ordinary_attention(name):
    """The last prompt begins as the first does, and finds that in the cache."""
    model, batch = zoo.build(name), oracle.prompts(37, 3)
    batch.append(batch[0][:33] + batch[1])
    options = {"backend": "cpu", "batch_max_tokens": 13, "page_size": 4, "enable_prefix_caching": True}
    engine = oracle.exact(model, **options).engine
    expected = [oracle.greedy(model, prompt, 6) for prompt in batch]
    oracle.assert_same(oracle.staggered(engine, batch, 6), expected)
    oracle.assert_same(oracle.staggered(engine, batch[2:], 6), expected[2:])
    assert engine.stats.mixed_steps and engine.stats.prefix_hit_tokens


def test_a_long_window_lies_in_ordinary_pages(monkeypatch):
    monkeypatch.setattr(plan, "LONGEST_POOLED_WINDOW", 9)
    model = zoo.build("mistral", sliding_window=11)
    assert oracle.assert_generates_alike(model, backend="cpu", page_size=4).engine.runner.rewindable
    assert_a_gap_in_the_mask_is_kept(model, on_the_engine=False)


def test_outlier_channels_in_keys_survive_the_fp8_cache():
    """Qwen2's keys have such biases. Nothing rotates this one, so it moves all scores alike and means nothing."""
    model, (text,) = zoo.build("gpt2"), oracle.prompts(40)
    with torch.no_grad():
        model.transformer.h[0].attn.c_attn.bias[64:128:16] = 16
        reference = model(torch.tensor([text])).logits[0]
    engine = oracle.exact(model, backend="cpu", kv_cache_dtype="fp8").engine
    assert 0 < agreement(reference, torch.cat(list(cached_logits(engine, text, True))), text).kl < 2e-3
