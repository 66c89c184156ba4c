"""DeepSeek V2 and V3 give transformers' tokens and logits, however the work is cut up and whatever runs it."""

import functools
import itertools

import pytest
import torch

from tests import oracle, zoo

NAMES = ["deepseek_v2", "deepseek_v3"]


@functools.cache
def model_on(name, device):
    return oracle.shared_model(name) if device == "cpu" else zoo.build(name).to(device)


@pytest.mark.parametrize(
    ("name", "backend", "compiler"),
    [
        *itertools.product(["deepseek_v3"], ["reference", "cpu", "triton"], ["eager", "inductor"]),
        ("deepseek_v2", "cpu", "inductor"),
        ("deepseek_v2", "triton", "eager"),
    ],
)
def test_backends_and_compilers(name, backend, compiler):
    model = model_on(name, "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
    for split in (True, False):
        options = {"backend": backend, "compiler": compiler, "split_decode_attn": split, "batch_max_tokens": 11}
        assert oracle.assert_generates_alike(model, lengths=(3, 19), new=4, **options).engine.stats.mixed_steps


@pytest.mark.parametrize("chunk", [1, 2, 16, 33, 4096])
@pytest.mark.parametrize("name", NAMES)
def test_any_chunk_size(name, chunk):
    oracle.assert_generates_alike(oracle.shared_model(name), (70, 1, 33), backend="cpu", batch_max_tokens=chunk)


@pytest.mark.parametrize("name", NAMES)
def test_eager_attention(name):
    model = oracle.one_layer(name)
    model.set_attn_implementation("eager")
    oracle.assert_generates_alike(model)


def test_nothing_recompiles_for_a_new_length_mix_or_cache_size(monkeypatch):
    model = oracle.shared_model("deepseek_v3")
    compilations = oracle.exact(model, backend="cpu", compiler="inductor").engine.stats.compilations
    monkeypatch.setattr("mixpass.compiler.lowering.lower._inductor", lambda *_: pytest.fail("compiled again"))
    for length, chunk, cache in ((500, 512, 1024), (30, 1, 64)):
        options = {"backend": "cpu", "compiler": "inductor", "batch_max_tokens": chunk, "max_cache_tokens": cache}
        fast = oracle.assert_generates_alike(model, (2, length, 1), **options)
        assert fast.engine.stats.compilations == compilations


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_token_sees_the_same_fp8_keys_on_every_path(backend):
    """One layer, so that no rounding of an earlier layer's output can flip an fp8 value."""
    model, batch = oracle.one_layer(), oracle.prompts(40, 9, 21)
    runs = [
        oracle.staggered(oracle.exact(model, backend=backend, kv_cache_dtype="fp8", **options).engine, batch, 6)
        for options in ({}, {"batch_max_tokens": 5}, {"batch_max_tokens": 5, "split_decode_attn": False})
    ]
    oracle.assert_same(runs[1], runs[0])
    oracle.assert_same(runs[2], runs[0])
    assert not torch.allclose(runs[0][0][1], oracle.greedy(model, batch[0], 6)[1], atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_transformers_is(dtype):
    ids, model = torch.tensor(oracle.prompts(60)), oracle.one_layer()
    with torch.no_grad():
        reference = model(ids).logits
        theirs = model.to(dtype)(ids).logits
        ours = oracle.exact(model, backend="cpu", batch_max_tokens=16)(ids).logits
    assert ours.dtype == dtype and (ours - reference).norm() < 1.2 * (theirs - reference).norm()
