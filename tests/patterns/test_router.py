"""A router's op must choose as the code that it replaces, or the code must stay."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mixpass.compiler.canonical.normalize import normalize
from mixpass.kernels.router import Router, choose_experts
from mixpass.patterns.graph import aten, value
from mixpass.patterns.router import match_router

EXPERTS, GROUPS = 24, 4


def route(logits, bias, per_group=2, marked=1, largest=True, dim=-1, interleaved=False, gathered=None):
    scores = logits.sigmoid()
    ranked = scores + bias
    grouped = ranked.view(-1, GROUPS, EXPERTS // GROUPS)
    best = grouped.topk(per_group).values.sum(-1).topk(2, largest=largest).indices
    mask = torch.zeros(len(logits), GROUPS).scatter(1, best, marked)
    mask = mask[:, None].expand(-1, EXPERTS // GROUPS, -1) if interleaved else mask[..., None].expand(grouped.shape)
    ids = ranked.masked_fill(~mask.reshape(-1, EXPERTS).bool(), -math.inf).topk(3).indices
    weights = (scores if gathered is None else gathered(scores)).gather(1, ids)
    return weights / (weights.sum(dim, keepdim=True) + 0.5) * 2.5, ids


def by_largest(logits, bias):
    scores = logits.softmax(-1)
    best = scores.view(-1, GROUPS, EXPERTS // GROUPS).max(-1).values.topk(1).indices
    mask = torch.zeros(len(logits), GROUPS).scatter(1, best, 1)[..., None].expand(-1, GROUPS, EXPERTS // GROUPS)
    weights, ids = scores.masked_fill(~mask.reshape(-1, EXPERTS).bool(), 0.0).topk(5)
    return weights * 16, ids


def matched(function):
    logits, bias = torch.randn(40, EXPERTS, generator=torch.Generator().manual_seed(0)), torch.arange(EXPERTS) / 99
    module = make_fx(lambda logits, bias: function(logits, bias))(logits, bias)
    for node, varies in zip(module.graph.find_nodes(op="placeholder"), (True, False), strict=True):
        node.meta["varies"] = varies
    normalize(module.graph)
    match = match_router(module.graph.find_nodes(op="call_function", target=aten.topk.default)[-1])
    if match:
        interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
        interpreter.run(logits, bias)
        known, router = interpreter.env, Router(**match.settings)
        chosen = choose_experts(known[match.logits], known.get(match.bias), router, value(match.weights).dtype)
        torch.testing.assert_close(chosen, (known[match.weights], known[match.ids]))
    return match and router


def test_deepseeks_routers_are_matched_whole():
    assert matched(route) == Router(3, "sigmoid", GROUPS, 2, 2, -math.inf, epsilon=0.5, scale=2.5)
    assert matched(by_largest) == Router(5, "softmax", GROUPS, 1, 1, 0.0, weighs_by_rank=True, scale=16)


def test_what_is_not_described_stays_around_the_op():
    assert matched(lambda *given: route(*given, dim=0)) == Router(3, "sigmoid", GROUPS, 2, 2, -math.inf)
    assert matched(lambda logits, _: logits.softmax(0).topk(2)) == Router(2, weighs_by_rank=True)


@pytest.mark.parametrize(
    "change", [{"per_group": 3}, {"marked": 0}, {"largest": False}, {"interleaved": True}, {"gathered": torch.square}]
)
def test_a_router_that_differs_is_left_alone(change):
    assert matched(lambda *given: route(*given, **change)) is None
