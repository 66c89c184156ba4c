import peft
import pytest
import torch

import mixpass
from tests import zoo
from tests.agreement import EXACT, PROMPTS, assert_agrees

ATTENTION = ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


def base(**overrides):
    torch.manual_seed(0)
    return zoo.build("deepseek_v3", num_hidden_layers=1, **overrides)


def lora(targets=ATTENTION, **settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, r=4, init_lora_weights=False, **settings)


def test_a_peft_model_follows_every_change_of_its_adapters(tmp_path):
    model = peft.get_peft_model(base(), lora(lora_dropout=0.5)).eval()
    fast = mixpass.compile(model, **EXACT)
    assert isinstance(fast, type(model))
    first = assert_agrees(fast, model)
    with fast.disable_adapter():
        plain = assert_agrees(fast, base())
    fast.add_adapter("other", lora(["kv_b_proj"], use_rslora=True))
    model.set_adapter("other")
    assert fast.active_adapter == "other"
    second = assert_agrees(fast, model)
    assert min((a - b).abs().max() for a, b in [(first, plain), (second, plain), (first, second)]) > 0.1

    model.merge_adapter()
    torch.testing.assert_close(assert_agrees(fast, model), second, atol=1e-4, rtol=0)
    with model.disable_adapter():  # which unmerges, but only in the next forward
        assert_agrees(fast, base())
    fast.set_adapter("default")
    with torch.no_grad():
        torch.testing.assert_close(fast(PROMPTS).logits[:, -1], first, atol=1e-4, rtol=0)

    fast(input_ids=PROMPTS, labels=PROMPTS).loss.backward()
    torch.optim.SGD(fast.parameters(), lr=1.0).step()
    assert (assert_agrees(fast, model) - first).abs().max() > 0.1
    fast.save_pretrained(tmp_path)
    assert_agrees(fast, peft.PeftModel.from_pretrained(base(), tmp_path))


def test_transformers_own_adapter_methods():
    model = base()
    fast = mixpass.compile(model, **EXACT)
    model.add_adapter(lora(["kv_b_proj", "lm_head"], use_dora=True))
    with torch.no_grad():
        model.model.layers[0].self_attn.kv_b_proj.lora_magnitude_vector["default"].weight.uniform_(0.5, 1.5)
    adapted = assert_agrees(fast, model)
    fast.disable_adapters()
    assert (assert_agrees(fast, base()) - adapted).abs().max() > 0.1


def test_lora_on_experts():
    config = lora(["kv_b_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = peft.get_peft_model(base(first_k_dense_replace=0), config).eval()
    fast = mixpass.compile(model, **EXACT)
    compilations = fast.engine.stats.compilations
    assert_agrees(fast, model)
    assert_agrees(fast, model)
    assert fast.engine.stats.compilations == compilations


def test_an_adapter_for_each_row_is_refused():
    fast = mixpass.compile(peft.get_peft_model(base(), lora(["o_proj"])).eval(), **EXACT)
    for call in fast, fast.generate:
        with pytest.raises(mixpass.RequestError, match=r"adapter_names.*set_adapter"):
            call(input_ids=PROMPTS, adapter_names=["default", "__base__"])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
        (lora(alora_invocation_tokens=[1, 2]), "some of a prompt's tokens"),
        (peft.PolyConfig(task_type="CAUSAL_LM", target_modules=["o_proj"]), "work of its own"),
    ],
)
def test_adapters_that_change_more_than_layers_are_refused(config, reason):
    with pytest.raises(mixpass.UnsupportedModelError, match=f"{reason}.*PeftModel itself"):
        mixpass.compile(peft.get_peft_model(base(), config), **EXACT)
