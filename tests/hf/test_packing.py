"""`weights="int4"` and `"int8"`, and what a packed model does with adapters, offloading, copies and saving."""

import copy
import pickle
import re

import accelerate
import pytest
import torch
import transformers as hf

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.hf.packed.modules import PackedModule
from tests import oracle, zoo
from tests.agreement import EXACT, PROMPTS, assert_agrees
from tests.hf import released
from tests.hf.support import ON_KERNELS, Widenings, write


def saved(tmp_path, name="deepseek_v3", **overrides):
    model = zoo.build(name, **released.SIZES | overrides)
    model.save_pretrained(tmp_path / "plain")
    return tmp_path / "plain", model


def packed_weights(model):
    modules = ((path, module) for path, module in model.named_modules() if isinstance(module, PackedModule))
    return {f"{path}.{name}": getattr(module, name) for path, module in modules for name in module.weight_formats}


def twin_of(packed, plain):
    twin = copy.deepcopy(plain)
    twin.load_state_dict({path: weight.clone() for path, weight in packed_weights(packed).items()}, strict=False)
    return twin


@pytest.mark.parametrize(("weights", "most_error"), [("int4", 0.09), ("int8", 0.006)])
def test_each_weight_gets_its_bits(tmp_path, weights, most_error):
    folder, plain = saved(tmp_path)
    fast = mixpass.load(folder, weights=weights, **ON_KERNELS)
    packed = packed_weights(fast)
    bits = {path.removeprefix("model.layers."): 8 // each.packed.format.per_byte for path, each in packed.items()}
    few = int(weights[-1])
    assert bits["1.mlp.experts.down_proj"] == bits["0.self_attn.o_proj.weight"] == bits["0.mlp.up_proj.weight"] == few
    assert bits["lm_head.weight"] == bits["0.self_attn.kv_a_proj_with_mqa.weight"] == 8
    assert not bits.keys() & {"0.self_attn.kv_b_proj.weight", "1.mlp.gate.weight", "0.mlp.down_proj.weight"}
    for path, weight in packed.items():
        original = plain.get_parameter(path)
        assert 0 < (weight - original).norm() / original.norm() < most_error, path
    assert_agrees(fast, twin_of(fast, plain))


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "longcat_flash"])
@pytest.mark.parametrize("hidden_size", [32, 160])
def test_bits_follow_the_role_and_not_the_width(tmp_path, name, hidden_size):
    sizes = {"o_lora_rank": 32} if name == "deepseek_v4" else {"v_head_dim": 16}
    zoo.build(name, hidden_size=hidden_size, q_lora_rank=64, **sizes).save_pretrained(tmp_path)
    bits = {8: set(), 4: set()}
    for path, weight in packed_weights(load_model(tmp_path, "int4")).items():
        if "self_attn" in path:
            bits[8 // weight.packed.format.per_byte].add(re.sub(r".*self_attn\.(\d\.)?|\.weight", "", path))
    compressors = {f"compressor.{owner}{part}_proj" for owner in ("", "indexer.") for part in ("kv", "gate")}
    assert bits[4] == {"q_b_proj", "o_b_proj" if name == "deepseek_v4" else "o_proj"}
    assert (
        bits[8] - {"q_a_proj"}
        == {
            "deepseek_v32": {"kv_a_proj_with_mqa", "indexer.wk", "indexer.wq_b"},
            "deepseek_v4": {"kv_proj", "compressor.indexer.q_b_proj", *compressors},
            "longcat_flash": {"kv_a_proj_with_mqa"},
        }[name]
    )


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_every_family_is_packed_and_read_back(tmp_path, name):
    plain = oracle.shared_model(name)
    plain.save_pretrained(tmp_path / "plain")
    load_model(tmp_path / "plain", "int4").save_pretrained(tmp_path / "packed")
    model = load_model(tmp_path / "packed")
    assert len(packed_weights(model)) > 4
    with torch.no_grad():
        torch.testing.assert_close(model(PROMPTS).logits, twin_of(model, plain)(PROMPTS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("weights", "tied"), [("int4", False), ("int4", True), ("int8", False)])
def test_transformers_reads_what_is_saved(tmp_path, weights, tied):
    pytest.importorskip("compressed_tensors")
    fast = mixpass.load(saved(tmp_path, tie_word_embeddings=tied)[0], weights=weights, **EXACT)
    fast.save_pretrained(tmp_path / "packed")
    theirs, loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not any(loaded.values())
    with pytest.raises(mixpass.UnsupportedModelError, match=r"q_a_proj: .* compressed-tensors\. mixpass\.load"):
        mixpass.compile(theirs)
    assert "compressed-tensors" in str(mixpass.explain(theirs))
    assert_agrees(fast, theirs)
    torch.testing.assert_close(load_model(tmp_path / "packed").state_dict(), fast.state_dict(), atol=0, rtol=0)


def test_transformers_reads_a_head_that_was_resized(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = load_model(saved(tmp_path, num_hidden_layers=1)[0], "int4")
    model.resize_token_embeddings(300, mean_resizing=False)
    model.save_pretrained(tmp_path / "packed")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(theirs(PROMPTS).logits, model(PROMPTS).logits, atol=1e-4, rtol=0)


def test_fp8_is_packed_again_into_fewer_bits_and_fp4_is_not(tmp_path):
    folder, twin = write(tmp_path / "v3", "fp8")
    twin.save_pretrained(tmp_path / "plain")
    states = (load_model(each, "int4").state_dict() for each in (folder, tmp_path / "plain"))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    with pytest.raises(mixpass.ConfigError, match="stored in FP4"):
        load_model(write(tmp_path / "v4", "fp4")[0], "int4")


def test_no_write_is_lost_and_nothing_unreadable_is_saved(tmp_path):
    folder, plain = saved(tmp_path, num_hidden_layers=1)
    fast, new = mixpass.load(folder, weights="int4", **EXACT), plain.lm_head.weight
    with pytest.raises(mixpass.MixpassError, match="frozen"):
        fast.lm_head.weight = new.data
    with pytest.raises(mixpass.MixpassError, match="frozen"):
        torch.neg(new.data, out=fast.lm_head.weight)
    for view in fast.lm_head.weight[0], fast.lm_head.weight.data[:, :3], fast.lm_head.weight.T[0].detach():
        with pytest.raises(mixpass.MixpassError, match="frozen"):
            view.zero_()
    for target in fast.lm_head.weight, fast.lm_head.weight[-2:]:
        with pytest.raises(mixpass.MixpassError, match="frozen"):
            torch.nn.init.normal_(target)
    with pytest.raises(mixpass.ConfigError, match="save_original_format"):
        fast.save_pretrained(tmp_path / "packed", save_original_format=False)


def test_bf16_with_inductor(tmp_path):
    folder, plain = saved(tmp_path, num_hidden_layers=1, first_k_dense_replace=0)
    fast = mixpass.load(folder, weights="int4", dtype=torch.bfloat16, kv_cache_dtype="auto")
    with torch.no_grad():
        ours, exact = fast(PROMPTS).logits.float(), twin_of(fast, plain)(PROMPTS).logits
    assert ((ours - exact).norm(dim=2) / exact.norm(dim=2)).median() < 0.05


def test_triton(tmp_path):
    pytest.importorskip("triton")
    folder, plain = saved(tmp_path, num_hidden_layers=1, first_k_dense_replace=0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fast = mixpass.load(folder, weights="int4", device_map=device, **EXACT | {"backend": "triton"})
    twin, batch = twin_of(fast, plain).to(device), oracle.prompts(5)
    oracle.assert_same(oracle.staggered(fast.engine, batch, 2), [oracle.greedy(twin, batch[0], 2)])


def test_copies_casts_and_transformers_own_loop(tmp_path):
    folder, plain = saved(tmp_path)
    fast = mixpass.load(folder, weights="int4", dtype=torch.bfloat16, **EXACT).to(torch.float32)
    twin = twin_of(fast, plain.bfloat16().float())
    twin.load_state_dict(fast.state_dict(), strict=False)
    twin.model.rotary_emb = fast.model.rotary_emb
    for each in fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_agrees(each, twin)
    with pytest.warns(UserWarning, match="beam"):
        beams = fast.generate(PROMPTS, num_beams=2, max_new_tokens=3)
    assert torch.equal(beams, twin.generate(PROMPTS, num_beams=2, max_new_tokens=3))


@pytest.mark.parametrize("source", ["int4", "fp8"])
def test_offloaded_to_disk(tmp_path, source):
    folder, weights = (saved(tmp_path)[0], source) if source == "int4" else (write(tmp_path, source)[0], None)
    whole = load_model(folder, weights)
    places = {"model.layers": "disk", "lm_head": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    fast = mixpass.load(folder, weights=weights, device_map=places, offload_folder=tmp_path / "offload", **ON_KERNELS)
    assert fast.model.layers[1].mlp.experts.down_proj_packed.is_meta
    assert_agrees(fast, whole)
    with pytest.warns(UserWarning, match="offloaded"):
        fast.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(load_model(tmp_path / "saved").state_dict(), whole.state_dict(), atol=0, rtol=0)


ADAPTERS = {
    "attention": {"target_modules": ["q_b_proj", "kv_b_proj", "o_proj", "lm_head"]},
    "dora": {"target_modules": ["kv_b_proj", "o_proj"], "use_dora": True},
    "experts": {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_lora_on_a_packed_base(tmp_path, kind):
    peft = pytest.importorskip("peft")
    folder, twin = write(tmp_path, "fp8")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **ADAPTERS[kind])
        return peft.get_peft_model(model, config).eval()

    base = assert_agrees(loaded := mixpass.load(folder, **ON_KERNELS), twin)
    model, twin = adapted(loaded), adapted(twin)
    fast = mixpass.compile(model, **ON_KERNELS)
    with Widenings() as widened:
        assert (assert_agrees(fast, twin) - base).abs().max() > 0.1
        for each in fast, twin:
            each(input_ids=PROMPTS, labels=PROMPTS).loss.backward()
    assert all(len(shape) == 2 for shape in widened.shapes)
    assert not [path for path, *_ in fast.engine.runner._dequantized if "o_proj" in path]
    gradients = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (fast, twin)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with pytest.raises(mixpass.MixpassError, match="frozen"):
        fast.merge_and_unload()


def test_a_packed_base_takes_a_second_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(load_model(write(tmp_path, "int4")[0]), peft.LoraConfig(target_modules=["o_proj"]))
    before = model(PROMPTS).logits
    model.add_adapter("second", peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.set_adapter("second")
    assert not torch.allclose(model(PROMPTS).logits, before)


def test_an_adapter_brings_whole_modules_in_place_of_packed_ones(tmp_path):
    peft = pytest.importorskip("peft")
    folder, plain = saved(tmp_path)
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["lm_head", "mlp"])
    twin = peft.get_peft_model(twin_of(load_model(folder, "int4"), plain), config).eval()
    fresh = peft.get_peft_model(load_model(folder, "int4"), config)
    assert fresh.get_nb_trainable_parameters()[0] == twin.get_nb_trainable_parameters()[0]
    torch.testing.assert_close(fresh(PROMPTS).logits, twin(PROMPTS).logits, atol=1e-4, rtol=0)
    for weight in filter(lambda weight: weight.requires_grad, twin.parameters()):
        weight.data.mul_(0.9)
    twin.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(load_model(folder, "int4"), tmp_path / "adapter")
    assert_agrees(mixpass.compile(model, **EXACT), twin)


def test_a_copy_of_a_model_stays_packed_and_a_copy_of_a_layer_can_be_trained(tmp_path):
    model = load_model(saved(tmp_path)[0], "int4")
    assert packed_weights(copy.deepcopy(model)).keys() == packed_weights(model).keys()
    mlp, x = model.model.layers[1].mlp, torch.randn(1, 3, 64)
    plain = copy.deepcopy(mlp).requires_grad_()
    assert packed_weights(mlp) and not packed_weights(plain)
    torch.testing.assert_close(plain(x), mlp(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_hooked_experts_list_their_weights_and_hold_only_codes(tmp_path, place):
    model = load_model(saved(tmp_path)[0], "int4")
    expected, keys = model(PROMPTS).logits, model.state_dict().keys()
    places = {"model.layers.1": place, "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("layers.0", "embed_tokens", "norm", "rotary_emb")}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path / "offload", force_hooks=True)
    experts = model.model.layers[1].mlp.experts
    assert hasattr(experts, "_hf_hook") and "down_proj" in dict(experts.named_parameters(recurse=False))
    assert list(map(id, experts.parameters(recurse=False))) == list(map(id, experts.parameters()))
    torch.testing.assert_close(model(PROMPTS).logits, expected)
    assert model.state_dict().keys() == keys
