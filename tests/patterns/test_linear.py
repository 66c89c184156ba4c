import pytest
import torch
import torch.nn.functional as F

from mixpass.patterns.linear import match_experts, match_linear
from tests.patterns.small_graphs import named, traced
from tests.snapshots import assert_expected_inline

WEIGHTS = {
    "weight": torch.empty(5, 3),
    "bias": torch.empty(5),
    "table": torch.empty(7, 5),
    "experts": torch.empty(4, 5, 3),
}


def matches(matcher, call):
    graph = traced(call, WEIGHTS, torch.empty(7, 3), torch.zeros(7, dtype=torch.long))
    found = [vars(match) for match in map(matcher, graph.nodes) if match]
    return "; ".join(f"{k}={v if isinstance(v, bool) else named(v)}" for match in found for k, v in match.items())


def test_linear():
    found = matches(match_linear, lambda w, x, _: F.linear(x, w["weight"], w["bias"]))
    assert_expected_inline(found, """x=input[7, 3]; weight=input[5, 3]; bias=input[5]""")
    found = matches(match_linear, lambda w, x, _: x @ w["weight"].T)
    assert_expected_inline(found, """x=input[7, 3]; weight=input[5, 3]; bias=None""")


def test_experts():
    found = matches(match_experts, lambda w, x, ids: w["experts"][ids].bmm(x[..., None]))
    assert_expected_inline(found, """x=reshape[7, 3, 1]; weight=input[4, 5, 3]; experts=input[7]; transposed=False""")
    found = matches(match_experts, lambda w, x, ids: x[:, None].bmm(w["experts"].mT[ids]))
    assert_expected_inline(found, """x=reshape[7, 1, 3]; weight=permute[4, 3, 5]; experts=input[7]; transposed=True""")


@pytest.mark.parametrize(
    "call",
    [
        lambda w, x, _: x @ x.T,
        lambda w, x, _: w["weight"] @ w["weight"].T + x.sum(),
        lambda w, x, _: torch.addmm(w["table"], x, w["weight"].T),
        lambda w, x, _: torch.addmm(w["bias"], x, w["weight"].T, alpha=2),
    ],
    ids=["tokens with tokens", "weights alone", "a bias for each row", "scaled"],
)
def test_near_misses_of_linear(call):
    assert not matches(match_linear, call)


@pytest.mark.parametrize(
    "call",
    [
        lambda w, x, ids: w["experts"][ids].bmm(x[..., None].expand(-1, -1, 2)),
        lambda w, x, ids: (w["experts"] * x[0])[ids].bmm(x[..., None]),
        lambda w, x, ids: w["experts"][None][ids, ids].bmm(x[..., None]),
    ],
    ids=["two vectors a row", "weights that depend on tokens", "two indices"],
)
def test_near_misses_of_experts(call):
    assert not matches(match_experts, call)
