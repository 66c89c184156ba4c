"""`mixpass.load` on released formats, and on checkpoints that are damaged or unknown."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.hf.version import Version
from tests import zoo
from tests.agreement import EXACT, PROMPTS, assert_agrees
from tests.hf import released
from tests.hf.released import RELEASES, edit_config, edit_tensors, release
from tests.hf.support import ON_KERNELS, Widenings, write


@pytest.fixture
def plain(tmp_path):
    zoo.build("deepseek_v3", **released.SIZES).save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


@pytest.mark.parametrize("kind", RELEASES)
def test_a_release_stays_packed_equals_its_twin_and_is_saved_as_it_came(tmp_path, kind):
    folder, twin = write(tmp_path, kind)
    fast = mixpass.load(folder, dtype=torch.float32, **ON_KERNELS)
    assert isinstance(fast, type(twin))
    assert_agrees(fast, twin)
    code = "".join(subgraph.code for subgraph in fast.engine.runner.program.partition.subgraphs)
    assert "fused_experts" in code and "routed_matmul" not in code
    stored = load_file(folder / "model.safetensors")
    assert sum(each.nbytes for each in fast.state_dict().values()) <= sum(each.nbytes for each in stored.values())
    with Widenings() as widened, torch.no_grad():
        fast.generate(PROMPTS, max_new_tokens=2)
        assert not widened.shapes
        own = fast(PROMPTS, labels=PROMPTS)  # the model's own forward
    assert all(len(shape) == 2 for shape in widened.shapes)
    torch.testing.assert_close(own.logits, twin(PROMPTS).logits.detach(), atol=1e-4, rtol=0)

    fast.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert saved.keys() == stored.keys()
    for key, tensor in stored.items():
        assert (saved[key].dtype, saved[key].float().tolist()) == (tensor.dtype, tensor.float().tolist()), key
    configs = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "saved"))
    assert next(configs)["quantization_config"] == next(configs)["quantization_config"]


def test_weights_that_no_product_reads_or_that_pad_their_words_are_widened(tmp_path):
    model = zoo.build("deepseek_v3", tie_word_embeddings=True, intermediate_size=100)
    pack = lambda stem, weight: released.integers(stem, weight, group=None)  # noqa: E731
    twin = release(model, tmp_path / "packed", pack, released.compressed_tensors(4, None))
    fast = mixpass.load(tmp_path / "packed", **ON_KERNELS)
    assert fast.lm_head.weight is fast.model.embed_tokens.weight
    assert_agrees(fast, twin)


def test_a_plain_checkpoint_is_loaded_as_transformers_loads_it(plain):
    fast, theirs = mixpass.load(plain, **EXACT), hf.AutoModelForCausalLM.from_pretrained(plain)
    torch.testing.assert_close(fast.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert fast.config.to_dict() == theirs.config.to_dict()
    assert fast.half().dtype == torch.float16  # which transformers refuses a quantised model


def test_keywords_go_to_from_pretrained_to_the_config_and_to_compile(plain):
    fast = mixpass.load(str(plain), dtype="bfloat16", num_hidden_layers=1, attn_implementation="eager", **EXACT)
    assert (fast.dtype, len(fast.model.layers), fast.config._attn_implementation) == (torch.bfloat16, 1, "eager")
    assert fast.engine.options.page_size == 4
    for keywords in {"page_sizes": 4}, {"page_size": 0}, {"weights": "int3"}, {"dtype": "int4"}, {"dtype": torch.int8}:
        with pytest.raises(mixpass.ConfigError, match=next(iter(keywords))):
            mixpass.load(plain, **keywords)


def test_kimi_k2_loads_into_deepseeks_class(tmp_path):
    folder, twin = write(tmp_path, "int4")
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    assert_agrees(mixpass.load(folder, trust_remote_code=True, **EXACT), twin)


def test_packed_weights_are_never_summed_and_the_others_are(tmp_path, monkeypatch):
    folder, twin = write(tmp_path, "fp8")
    fast = mixpass.load(folder, **EXACT)
    before = Version(fast).checksum()
    fast.model.layers[0].mlp.up_proj.weight_packed.data[0, 0] ^= 1
    assert Version(fast).checksum() == before
    fast.model.layers[0].mlp.up_proj.weight_packed.data[0, 0] ^= 1
    assert_agrees(fast, twin)
    for model in fast, twin:
        model.model.layers[0].input_layernorm.weight.data.neg_()
    assert_agrees(fast, twin)


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def without_a_shard(folder):
    names = dict.fromkeys(load_file(folder / "model.safetensors"), "one.safetensors") | {"more": "two.safetensors"}
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))


EXPERT = "model.layers.1.mlp.experts.3.down_proj"


def without(*keys):
    return lambda folder: edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in keys])


def with_tensor(key, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({key: tensor}))


def described_as(config):
    return lambda folder: edit_config(folder, quantization_config=config)


FAULTS = {
    r"model.safetensors \(.* bytes\) is cut short": cut_short,
    "lists two.safetensors, which is missing": without_a_shard,
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "generation_config.json is cut short": lambda folder: (folder / "generation_config.json").write_text('{"eos'),
    "hidden_size": lambda folder: edit_config(folder, hidden_size="64"),
    "is not a folder": shutil.rmtree,
    "it is an adapter": lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"),
    "unknown format, 'awq'": described_as({"quant_method": "awq"}),
    "asymmetric 4-bit": described_as(released.compressed_tensors(symmetric=False)),
    "stored as 3-bit": described_as(released.compressed_tensors(3)),
    "stored with reordered groups": with_tensor(f"{EXPERT}.weight_g_idx", torch.zeros(32)),
    r"unknown format: I32 \[64, 4\] with F32 scales \[3, 3\]": with_tensor(f"{EXPERT}.weight_scale", torch.ones(3, 3)),
    "stored as I32, with no scale": without(f"{EXPERT}.weight_scale"),
    "does not hold the 4 experts": without(f"{EXPERT}.weight_scale", f"{EXPERT}.weight_packed"),
    "its files lack model.norm.weight": without("model.norm.weight"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_with_the_cause(tmp_path, message):
    folder, _ = write(tmp_path, "int4")
    FAULTS[message](folder)
    with pytest.raises(mixpass.ConfigError, match=f"cannot load .*{message}"):
        mixpass.load(folder)


def test_weights_that_cannot_fit_are_refused_with_the_way_out(plain, monkeypatch):
    size = (plain / "model.safetensors").stat().st_size
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0.6 * size))
    with pytest.raises(mixpass.ConfigError, match=r"need .* GB on cpu.*--weights int4"):
        mixpass.load(plain)
    assert load_model(plain, "int4").is_quantized
