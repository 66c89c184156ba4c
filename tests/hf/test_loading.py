"""`mixpass.load` on released formats, and on checkpoints that are damaged or unknown."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import mixpass
from mixpass.hf.loading import footprint
from mixpass.hf.loading.pretrained import load_model
from mixpass.hf.packed.layout import on_huge_pages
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


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_loaded_model_does_not_depend_on_its_files(plain, name):
    if name.endswith(".bin"):
        torch.save(load_file(plain / "model.safetensors"), plain / name)
        (plain / "model.safetensors").unlink()
    state = load_model(plain).state_dict()
    before = {key: each.clone() for key, each in state.items()}
    with open(plain / name, "r+b") as file:
        file.write(bytes((plain / name).stat().st_size))
    torch.testing.assert_close(state, before, atol=0, rtol=0)


def test_a_device_map_never_reads_a_file_that_has_changed(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(plain)
    model = load_model(".", device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path / "offload")
    monkeypatch.chdir(plain.parent)
    model(PROMPTS)
    shutil.copyfile(shutil.copy(plain / "model.safetensors", tmp_path), plain / "model.safetensors")
    with pytest.raises(mixpass.MixpassError, match=r"model\.safetensors has changed"):
        model(PROMPTS)


def test_kimi_k25_loads_under_the_names_of_its_release(tmp_path):
    text = zoo.build("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0).config.to_dict()
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = hf.Kimi_K25Config(
        text_config=text, vision_config=vision, tie_word_embeddings=False, projection_hidden_size=16
    )
    twin = release(hf.Kimi_K25ForConditionalGeneration(config), folder := tmp_path / "packed", *RELEASES["int4"][1:])
    fields = json.loads((folder / "config.json").read_text())
    fields["text_config"] |= {"model_type": "kimi_k2", "quantization_config": fields.pop("quantization_config")}
    fields["vision_config"]["_attn_implementation"] = "flash_attention_2"
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": ["KimiK25ForConditionalGeneration"]}))
    model = load_model(folder)
    assert model.is_quantized
    torch.testing.assert_close(model(PROMPTS).logits, twin(PROMPTS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("apply_scale", [False, True])
def test_mistrals_softmax_scale_follows_its_params(tmp_path, apply_scale):
    rope = hf.Mistral4Config().rope_parameters
    del rope["partial_rotary_factor"]
    theirs = zoo.build("mistral4", num_hidden_layers=1, rope_parameters=rope)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "params.json").write_text(json.dumps({"yarn": {"apply_scale": apply_scale}}))
    load_model(tmp_path).save_pretrained(tmp_path / "saved")
    attention = theirs.model.layers[0].self_attn
    assert attention.scaling > 2 * attention.qk_head_dim**-0.5
    attention.scaling = attention.scaling if apply_scale else attention.qk_head_dim**-0.5
    for model in load_model(tmp_path), type(theirs).from_pretrained(tmp_path / "saved"):
        torch.testing.assert_close(model(PROMPTS).logits, theirs(PROMPTS).logits)


def test_a_kernel_with_no_huge_pages(monkeypatch):
    monkeypatch.setattr("mmap.MADV_HUGEPAGE", 9999, raising=False)
    assert on_huge_pages(torch.empty(1 << 20, device="meta")).fill_(1).sum() == 1 << 20


@pytest.mark.parametrize("controller", footprint.MEMORY_FILES)
def test_free_memory_in_a_container_is_its_limit_less_what_cannot_be_reclaimed(tmp_path, monkeypatch, controller):
    limit, usage, prefix = footprint.MEMORY_FILES[controller]
    (job := tmp_path / controller / "job").joinpath("step").mkdir(parents=True)
    stat = f"anon 600\n{prefix}active_file 100\n{prefix}inactive_file 200\n"
    for name, text in {limit: "1000", usage: "900", "memory.stat": stat, f"step/{limit}": "max"}.items():
        (job / name).write_text(text)
    (tmp_path / "own").write_text(f"3:cpu:/\n0:{controller}:/job/step\n")
    monkeypatch.setattr(footprint, "CGROUPS", tmp_path), monkeypatch.setattr(footprint, "OWN_GROUPS", tmp_path / "own")
    assert footprint.free_bytes(torch.device("cpu")) == 400
