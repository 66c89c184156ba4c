"""Models that other libraries have quantised. `test_packing.py` has compressed-tensors."""

import copy

import pytest
import torch
import transformers as hf
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import mixpass
from mixpass.hf.version import Version
from tests import oracle
from tests.agreement import EXACT, assert_agrees
from tests.hf import released
from tests.hf.support import Widenings, as_on_a_gpu, experts_layer


def test_no_probe_or_step_widens_the_fp8_experts_of_transformers():
    plain = experts_layer()
    model = as_on_a_gpu(plain)
    fast = mixpass.compile(model, **EXACT)
    with Widenings() as widened:
        mixpass.compile(model, **EXACT)  # which reuses the trace, and probes again
        assert_agrees(fast, plain)
    assert widened.shapes and all(len(shape) == 2 for shape in widened.shapes)


@pytest.mark.skipif(not hasattr(hf.FineGrainedFP8Config(), "expert_dtype"), reason="this transformers has no FP4")
@torch.no_grad()
def test_the_fp4_experts_of_transformers():
    plain, config = experts_layer(), hf.FineGrainedFP8Config(expert_dtype="fp4", scale_fmt="ue8m0")
    model = replace_with_fp8_linear(copy.deepcopy(plain), [], config, True).eval()
    for path, module in plain.named_modules():
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(path, module)
    for name in "gate_up_proj", "down_proj":
        weight = getattr(plain.model.layers[0].mlp.experts, name)
        stored, values = released.fp4("", weight.flatten(0, 1))
        weight.copy_(values.view_as(weight))
        for key, tensor in zip((name, f"{name}_scale_inv"), stored.values(), strict=True):
            setattr(model.model.layers[0].mlp.experts, key, torch.nn.Parameter(tensor.unflatten(0, (4, -1)), False))
    assert_agrees(mixpass.compile(model, **EXACT), plain)


def test_bitsandbytes_is_refused_by_name():
    model = oracle.one_layer()
    model.model.layers[0].mlp.up_proj.__class__ = type(
        "Linear4bit", (torch.nn.Linear,), {"__module__": "bitsandbytes.nn"}
    )
    with pytest.raises(mixpass.UnsupportedModelError, match=r"mlp\.up_proj: .* bitsandbytes\. mixpass\.load"):
        mixpass.compile(model)


def test_any_other_failure_names_the_library_too():
    model = oracle.one_layer()
    model.quantization_method, model.lm_head.forward = "awq", lambda x: x.numpy()
    with pytest.raises(mixpass.UnsupportedModelError, match=r"(?s)lm_head.*quantised by awq\. mixpass\.load"):
        mixpass.compile(model, **EXACT)


def test_the_checksum_reads_the_data_of_a_tensor_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    model, data = torch.nn.Linear(2, 2), torch.ones(2, 2)
    model.register_buffer("wrapped", TwoTensor(torch.ones(2, 2), data))
    before = Version(model).checksum()
    data[1, 1] = 2
    assert Version(model).checksum() != before
