"""FP8 and fp16 weights, and classes from remote code."""

import copy
import json
import textwrap

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import mixpass
from mixpass.hf.fp8_weights import true_block_sizes
from mixpass.hf.loading.misread import check_fp8_blocks
from tests import zoo
from tests.agreement import EXACT, assert_agrees
from tests.hf import released
from tests.hf.support import BLOCK, as_on_a_gpu, experts_layer, quantize_


def test_fp8_modules():
    oracle = experts_layer()
    fast = mixpass.compile(as_on_a_gpu(oracle), **EXACT)
    assert_agrees(fast, oracle)
    code = "".join(subgraph.code for subgraph in fast.engine.runner.program.partition.subgraphs)
    assert code.count("mixpass.fused_experts") == 1 and "dequantize" not in code


def test_lora_on_the_codes_of_fp8_modules_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], target_parameters=["experts.down_proj"])
    with pytest.raises(mixpass.UnsupportedModelError, match=r"FP8 codes without their scales.*mixpass\.load"):
        mixpass.compile(peft.get_peft_model(as_on_a_gpu(experts_layer()), config).eval(), **EXACT)


def test_fp8_checkpoint_dequantised_as_it_loads(tmp_path):
    experts_layer().save_pretrained(tmp_path / "plain")
    experts_layer().save_pretrained(tmp_path / "fp8")
    plain = load_file(tmp_path / "plain/model.safetensors")
    quantized = dict(plain)
    for name in [name for name in plain if "_proj" in name and name.endswith("weight")]:
        quantized[name], quantized[f"{name}_scale_inv"] = quantize_(plain[name])
    save_file(plain, tmp_path / "plain/rounded"), save_file(quantized, tmp_path / "fp8/model.safetensors")
    (tmp_path / "plain/rounded").replace(tmp_path / "plain/model.safetensors")
    config = json.loads((tmp_path / "fp8/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": BLOCK, "dequantize": True}
    (tmp_path / "fp8/config.json").write_text(json.dumps(config))

    with true_block_sizes():
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_weights_that_were_dequantised_with_the_wrong_blocks_are_refused(tmp_path):
    pack = lambda stem, weight: ".experts." in stem and released.fp8(stem, weight, (20, 20))  # noqa: E731
    config = {"quant_method": "fp8", "weight_block_size": [20, 20], "dequantize": True}
    released.release(experts_layer(), tmp_path / "fp8", pack, config)
    with pytest.raises(mixpass.UnsupportedModelError, match="gate_up_proj holds wrong values"):
        mixpass.compile(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8"))
    with true_block_sizes():
        check_fp8_blocks(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8"))


class DequantizingLinear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.codes, self.scales = map(torch.nn.Buffer, quantize_(linear.weight.detach()))

    def forward(self, x):
        rows, columns = self.codes.shape
        scales = self.scales.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)[:rows, :columns]
        return x @ (self.codes.to(x.dtype) * scales).T


def test_a_weight_with_its_own_dequantisation():
    model = zoo.build("deepseek_v3", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj, attention.o_proj = map(DequantizingLinear, (attention.kv_b_proj, attention.o_proj))
    assert_agrees(mixpass.compile(model, **EXACT), model)


def test_fp16():
    model = zoo.build("deepseek_v3", num_hidden_layers=1).half()
    assert_agrees(mixpass.compile(model, **EXACT), copy.deepcopy(model).float(), tolerance=0.02)


REMOTE_CODE = """
    import transformers


    class RemoteForCausalLM(transformers.DeepseekV3ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].mlp.register_forward_pre_hook(self.count_tokens)

        def count_tokens(self, module, inputs):
            return inputs[0] / inputs[0].argmax(-1).flatten().bincount().cpu().numpy().max()
"""


def test_remote_code_is_told_the_way_to_the_built_in_class(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = zoo.build("deepseek_v3", num_hidden_layers=1)
    model.config.auto_map = {"AutoModelForCausalLM": "remote.RemoteForCausalLM"}
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/remote.py").write_text(textwrap.dedent(REMOTE_CODE))
    remote = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    with pytest.raises(mixpass.UnsupportedModelError, match=r"(?s)layers\.0\.mlp: .*Without trust_remote_code"):
        mixpass.compile(remote, **EXACT)
    assert type(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=False)) is type(model)
