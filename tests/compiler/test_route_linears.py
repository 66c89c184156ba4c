import warnings
from unittest.mock import patch

import pytest
import torch

import mixpass
from mixpass.hf.loading.pretrained import load_model
from mixpass.kernels.cpu import backend as cpu
from tests import oracle
from tests.agreement import EXACT, assert_agrees
from tests.hf import released


class Experts(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.weight, self.between = torch.nn.Parameter(torch.randn(4, 64, 64) / 8), between

    def forward(self, x, chosen, shares):
        weights = self.between(self.weight[chosen[:, 0]])
        return torch.bmm(weights, x[..., None].to(weights.dtype))[..., 0].to(x.dtype) * shares[:, :1]


def with_experts(between):
    model = oracle.one_layer(first_k_dense_replace=0)
    torch.manual_seed(0)
    model.model.layers[0].mlp.experts = Experts(between)
    return model


def test_experts_that_match_say_nothing():
    model = with_experts(lambda weights: weights)
    assert "slow" not in str(mixpass.explain(model))
    with warnings.catch_warnings(action="error", category=UserWarning):
        oracle.assert_generates_alike(model)


def test_experts_that_do_not_match_are_shown_and_still_right():
    model = with_experts(lambda weights: weights.double())
    report = mixpass.explain(model)
    assert report.supported and "layers.0.mlp.experts: slow: its experts do not match the routed op" in str(report)
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts will be slow.*_to_copy.*0\.0164 MB"):
        oracle.assert_generates_alike(model)


@pytest.mark.parametrize(("name", "rank", "widened"), [("deepseek_v4", 32, 0), ("deepseek_v4", 24, 1)])
def test_a_grouped_projection_stays_packed_unless_its_groups_cut_a_block(tmp_path, name, rank, widened):
    model = oracle.one_layer(name, layer_types=["sliding_attention"], mlp_layer_types=["moe"], o_lora_rank=rank)
    twin = released.release(model, tmp_path / "packed", *released.RELEASES["fp4"][1:])
    fast = mixpass.load(tmp_path / "packed", **EXACT | {"backend": "cpu"})
    assert_agrees(fast, twin)
    derive = fast.engine.runner.program.partition.derive
    assert derive.code.count("e4m3") == widened


@pytest.mark.parametrize("rank", [32, 24])
@torch.no_grad()
def test_a_grouped_projection_cuts_no_interleaved_tile(tmp_path, rank):
    sizes = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "o_lora_rank": rank}
    oracle.one_layer("deepseek_v4", **sizes).save_pretrained(tmp_path)
    model, ids = load_model(tmp_path, "int8", dtype=torch.bfloat16), torch.arange(3, 12)[None]
    expected = model(ids).logits
    logits = mixpass.compile(model, **EXACT | {"backend": "cpu"})(ids).logits
    assert ((logits - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.05


@torch.no_grad()
def test_a_router_in_fp32_reads_its_weight_as_it_is_stored():
    model = oracle.one_layer(first_k_dense_replace=0).bfloat16()
    router, weights = model.model.layers[0].mlp.gate.weight, []
    fast = oracle.exact(model, backend="cpu")
    with patch.object(
        cpu, "linears", lambda x, own, biases, real=cpu.linears: weights.extend(own) or real(x, own, biases)
    ):
        fast(torch.tensor([[1, 2]]))
    assert router.data_ptr() in [weight.data_ptr() for weight in weights]
