import math

import pytest
import torch

from mixpass.kernels.router import Router, choose_experts
from tests.kernels.cases import BF16, F32

V3 = Router(8, "sigmoid", groups=8, top_groups=4, per_group=2, excluded=-math.inf, epsilon=1e-20, scale=2.5)


def assert_same_choice(backend, device, logits, bias, router):
    weights, ids = backend.choose_experts(logits.to(device), None if bias is None else bias.to(device), router, F32)
    expected, expected_ids = choose_experts(logits, bias, router, F32)
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected, equal_nan=True)
    return weights


@pytest.mark.parametrize(
    ("experts", "biased", "dtype", "router"),
    [
        (256, True, F32, V3),
        (60, False, F32, Router(6, "softmax", groups=5, top_groups=3, weighs_by_rank=True, scale=16)),
        (12, True, F32, Router(5, "none", groups=6, top_groups=2, per_group=2, weighs_by_rank=True)),
        (384, False, BF16, Router(3, "softmax", epsilon=0.0)),
        (1, True, F32, Router(1)),
    ],
    ids=["v3", "v2", "too-few-kept", "ties", "one"],
)
def test_the_triton_router_chooses_as_the_reference(backend, device, experts, biased, dtype, router):
    logits = torch.randn(3, experts).to(dtype)
    logits[2] = logits[2].round()
    assert_same_choice(backend, device, logits, torch.randn(experts) if biased else None, router)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_the_weights_of_the_triton_router(backend, device):
    logits = torch.randn(3, 32)
    logits[0, 21], logits[1] = torch.nan, torch.nan
    assert assert_same_choice(backend, device, logits, None, V3).isnan().any(1).tolist() == [True, True, False]
