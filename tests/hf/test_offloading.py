"""Offloaded experts give the bits of those in memory, or a clear error."""

import copy
import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch

import mixpass
from mixpass import ops
from mixpass.hf.loading.pretrained import load_model
from mixpass.kernels.cpu.recording import Recording
from mixpass.ops.offloaded import counting_experts
from tests import zoo
from tests.agreement import PROMPTS
from tests.hf import released
from tests.hf.support import write

EXPERTS, EXPERT_BYTES = 8, 3 * 64 * 32 * 2
OPTIONS = {"compiler": "eager", "dtype": torch.bfloat16}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offloading")
    sizes = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 3, "first_k_dense_replace": 0, "n_group": 1}
    zoo.build("deepseek_v3", **released.SIZES | sizes | {"topk_group": 1}).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fast(plain):
    return mixpass.load(plain, offload_experts="disk", max_expert_memory=2 * EXPERT_BYTES, **OPTIONS)


def experts_of(model):
    return model.model.layers[-1].mlp.experts


def block(model, x, ids, routing, backend="cpu"):
    weights = experts_of(model).gate_up_proj, experts_of(model).down_proj
    stored = [
        (*each.packed[:2], str(each.packed.format)) if hasattr(each, "packed") else (each.detach(), None, "plain")
        for each in weights
    ]
    return ops.fused_experts(x, ids, routing, *stored[0], *stored[1], "silu", 7.0, backend)


def tokens(count, dtype, experts=EXPERTS):
    """Some ids are another rank's, and some repeat."""
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(-1, experts + 1, (count, 3), generator=generator)
    return torch.randn(count, 64, generator=generator).to(dtype), ids, torch.rand(count, 3, generator=generator)


@pytest.mark.parametrize("kind", ["bf16", "packed as it is read", "stacked", *released.RELEASES])
def test_every_format_gives_the_same_bits_with_any_cache(plain, tmp_path, kind):
    folder, weights = (
        write(tmp_path, kind)[0] if kind in released.RELEASES else plain,
        "int4" if "read" in kind else None,
    )
    if kind == "stacked":
        load_model(plain).save_pretrained(folder := tmp_path, save_original_format=False)
    dtype = torch.float32 if kind in ("stacked", "fp8") else torch.bfloat16  # fp32 shows the order of a sum.
    whole = load_model(folder, weights, dtype=dtype)
    count, stored = len(experts_of(whole).down_proj), sum(each.nbytes for each in experts_of(whole).parameters())
    for place, most in ("disk", 3 * stored // count), ("cpu", "1GB"):
        model = load_model(folder, weights, dtype=dtype, offload_experts=place, max_expert_memory=most)
        for rows, backend in (1, "cpu"), (5, "reference"), (400 if kind == "stacked" else 40, "cpu"):
            given = tokens(rows, dtype, count)
            assert torch.equal(block(model, *given, backend), block(whole, *given, backend)), (place, rows)
        assert torch.equal(experts_of(model).down_proj[1] + 0, experts_of(whole).down_proj[1] + 0)


def logits(model, ids=PROMPTS):
    return torch.stack(model.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits)


def test_an_engine_gives_the_same_bits_and_prefill_reads_each_expert_once(plain, fast):
    stats = fast.engine.stats
    assert (stats.expert_hits, stats.expert_misses) == (0, 0)  # The probe is not counted.
    fast.generate(torch.arange(100, 200)[None], max_new_tokens=1)
    assert EXPERTS < stats.expert_hits + stats.expert_misses <= 2 * EXPERTS
    assert stats.expert_bytes_read == stats.expert_misses * EXPERT_BYTES
    assert sum(each.nbytes for each in fast.offloaded_layers[0].cache.weights) == 2 * EXPERT_BYTES
    assert torch.equal(logits(fast), logits(mixpass.load(plain, **OPTIONS)))


def test_the_least_recently_used_expert_goes(fast):
    counts, (x, _, routing) = (
        SimpleNamespace(expert_hits=0, expert_misses=0, expert_bytes_read=0),
        tokens(1, fast.dtype),
    )
    block(fast, x, torch.tensor([[0, 1, 1]]), routing)
    with counting_experts(counts):
        for expert in 0, 2, 0, 1:
            block(fast, x, torch.full((1, 3), expert), routing)
    assert (counts.expert_hits, counts.expert_misses) == (2, 2)


def test_a_replayed_step_reads_its_own_experts(fast):
    given, recording = tokens(2, fast.dtype), Recording()
    weights = [each for name in ("gate_up_proj", "down_proj") for each in experts_of(fast).packed_weight(name)]
    out = recording.record(lambda: 2 * ops.fused_experts(*given, *weights, "silu", 7.0, "cpu"))
    given[1].copy_(torch.tensor([[7, 6, 5], [0, 3, 2]]))
    recording.replay()
    assert torch.equal(out, 2 * block(fast, *given))


def test_its_own_forward_and_copies_are_right_and_nothing_partial_is_stored(plain, fast, tmp_path):
    whole, model = load_model(plain, dtype="float32"), load_model(plain, dtype="float32", offload_experts="disk")
    for each in whole, (copied := copy.deepcopy(model)):
        each(PROMPTS, labels=PROMPTS).loss.backward()
    torch.testing.assert_close(copied(PROMPTS).logits, whole(PROMPTS).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(copied.model.embed_tokens.weight.grad, whole.model.embed_tokens.weight.grad)
    for message, action in {
        "cannot be saved": lambda: fast.save_pretrained(tmp_path),
        "cannot be pickled": lambda: pickle.dumps(fast),
        "is offloaded": lambda: model.load_state_dict(whole.state_dict(), strict=False),
        "give the dtype": lambda: block(model, *tokens(1, torch.half)),
    }.items():
        with pytest.raises(mixpass.MixpassError, match=message):
            action()
    assert not os.listdir(tmp_path)


def overwrite_and_keep_the_time(file):
    before = file.stat()
    file.write_bytes(bytes(before.st_size))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite_and_keep_the_time, lambda file: os.truncate(file, 100), os.remove])
def test_a_file_that_changes_is_an_error(plain, tmp_path, change):
    model = load_model(shutil.copytree(plain, tmp_path / "copy"), offload_experts="disk", max_expert_memory="30kb")
    model(PROMPTS)
    change(tmp_path / "copy/model.safetensors")
    for _ in range(2):
        with pytest.raises(mixpass.MixpassError, match=r"model\.safetensors has (changed|been removed)"):
            model(PROMPTS)


def test_auto_offloads_only_what_does_not_fit_and_says_so(plain, monkeypatch):
    assert not hasattr(load_model(plain, max_expert_memory="1GB"), "offloaded_layers")
    monkeypatch.setattr("mixpass.hf.loading.footprint.unfilled_bytes", lambda: 0)  # of other tests' models
    free = (plain / "model.safetensors").stat().st_size - EXPERTS * EXPERT_BYTES
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free))
    with pytest.warns(UserWarning, match="experts are read from the checkpoint") as said:
        assert load_model(plain).offloaded_layers
    assert len(said) == 1 and load_model(plain, offload_experts="cpu").offloaded_layers
    with pytest.raises(mixpass.ConfigError, match="its weights need"):
        load_model(plain, offload_experts=False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"offload_experts": True}, "must be one of"),
        ({"max_expert_memory": "lots"}, "number of bytes"),
        ({"max_expert_memory": 100}, "must hold one expert, of 12,288"),
        ({"max_expert_memory": "1GB", "offload_experts": False}, "is False"),
        ({"offload_experts": "disk", "first_k_dense_replace": 2}, "no stacked experts"),
    ],
)
def test_bad_options_are_refused(plain, keywords, message):
    with pytest.raises(mixpass.ConfigError, match=message):
        mixpass.load(plain, **keywords)
