import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mixpass
from mixpass.hf.loading.pretrained import load_model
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


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BARE = [*EXPERTS, "mlp.gate.weight", "q_a_proj.weight"]


class Results(TorchDispatchMode):
    """The sizes, in any order of axes, of the new tensors that ops make."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes.add(tuple(sorted(result.shape)))
        return result


def assert_no_step_copies_a_weight(fast):
    modules = fast.engine.runner.model.modules()
    held = [getattr(module, name, None) for module in modules for name in ("weight", "gate_up_proj", "down_proj")]
    sizes = {tuple(sorted(weight.shape)) for weight in held if isinstance(weight, torch.Tensor) and weight.ndim > 1}
    request = fast.engine.submit([1, 2, 3], max_new_tokens=3)
    fast.engine.step()
    with Results() as made:
        fast.engine.step()
    request.cancel()
    assert made.sizes and not made.sizes & sizes


def test_lora_on_experts_and_other_bare_parameters():
    config = lora(["kv_b_proj"], target_parameters=BARE)
    model = peft.get_peft_model(base(first_k_dense_replace=0, attention_bias=True), config).eval()
    model.add_adapter("other", lora(["o_proj"], target_parameters=BARE, lora_alpha=1))
    model.base_model.set_adapter(["default", "other"])
    fast = mixpass.compile(model.eval(), **EXACT | {"backend": "cpu", "cpu_graphs": False})
    compilations, first = fast.engine.stats.compilations, assert_agrees(fast, model)
    assert_no_step_copies_a_weight(fast)
    with torch.no_grad():
        model.base_model.model.model.layers[0].mlp.experts.lora_B["other"].weight.mul_(-3)
    assert (assert_agrees(fast, model) - first).abs().max() > 0.01
    assert fast.engine.stats.compilations == compilations


@pytest.mark.parametrize("settings", [{"target_parameters": EXPERTS}, {"use_dora": True}], ids=["lora", "dora"])
def test_no_step_merges_an_adapter_into_a_packed_weight(tmp_path, settings):
    base(first_k_dense_replace=0, v_head_dim=32).bfloat16().save_pretrained(tmp_path)
    config = lora(["kv_b_proj", "o_proj", "q_a_proj"], **settings)
    model = peft.get_peft_model(load_model(tmp_path, "int8"), config).eval()
    assert_no_step_copies_a_weight(mixpass.compile(model, **EXACT))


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
