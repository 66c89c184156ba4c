"""Small MoE blocks through the pass, before and after, and whole models through `explain`."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.fx import GraphModule

import mixpass
from mixpass import ops
from mixpass.compiler.passes.fuse_experts import fuse_experts
from mixpass.compiler.report import Report
from mixpass.kernels import reference
from mixpass.patterns.graph import op_name
from tests import oracle
from tests.patterns.small_graphs import traced

TOKENS, EXPERTS, HIDDEN, INTERMEDIATE = 5, 4, 8, 6


def halves(gate):
    return lambda both: gate(*both.chunk(2, dim=-1))


def project(weight, rows, ids):
    return weight[ids].bmm(rows[..., None]).squeeze(2)


def block(weights, x, ids, routing, **steps):
    """As transformers writes it. A keyword replaces one step."""
    top_k = ids.shape[1]
    usual = {
        "copy": lambda x: x.repeat_interleave(top_k, dim=0),
        "project": project,
        "gate": halves(lambda gate, up: F.silu(gate) * up),
        "second_ids": lambda ids: ids,
        "combine": lambda out, routing: (out.view(TOKENS, top_k, -1) * routing[..., None]).sum(1).to(x.dtype),
    }
    do, ids = SimpleNamespace(**usual | steps), ids.flatten()
    gated = do.gate(do.project(weights["gate_up"], do.copy(x), ids))
    return do.combine(do.project(weights["down"], gated, do.second_ids(ids)), routing)


def fused(call, top_k=2, dtype=torch.float32):
    """The graph after the pass, whose result must be the one before, and the verdict."""
    generator = torch.Generator().manual_seed(0)
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE), (TOKENS, HIDDEN), (TOKENS, top_k)
    gate_up, down, x, routing = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    inputs = x, torch.randint(EXPERTS, (TOKENS, top_k), generator=generator), routing.float()
    weights, context = {"gate_up": gate_up, "down": down}, SimpleNamespace(backend="reference", report=Report())
    graph = traced(call, weights, *inputs)
    matches, (verdict,) = fuse_experts(graph, context), context.report.experts.values()
    assert matches == len(graph.find_nodes(op="call_function", target=ops.fused_experts))
    if dtype != torch.bfloat16:
        actual = GraphModule({}, graph)(weights, *inputs)
        torch.testing.assert_close(actual, call(weights, *inputs), atol=1e-4, rtol=1e-5)
    return [op_name(node) for node in graph.nodes if node.op == "call_function"], verdict


def moe(**steps):
    return lambda weights, x, ids, routing: block(weights, x, ids, routing, **steps)


def test_a_block_becomes_one_op():
    names, verdict = fused(lambda weights, x, _, __: moe()(weights, x, *x[:, :EXPERTS].topk(2)[::-1]))
    assert names == ["slice", "topk", "getitem", "getitem", "fused_experts"]
    assert verdict == "fused: MoE, top 2 of 4 experts; hidden 8, intermediate 6, silu, float32 weights"


SPELLINGS = {
    "gelu_tanh": moe(gate=halves(lambda gate, up: up * F.gelu(gate, approximate="tanh"))),
    "gelu": moe(gate=halves(lambda gate, up: F.gelu(gate) * up)),
    "relu": moe(gate=lambda both: both[:, :-INTERMEDIATE].relu() * both[:, -INTERMEDIATE:]),
    "silu with limit 0.5": moe(gate=halves(lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5))),
    "silu": moe(combine=lambda out, routing: (routing.view(-1, 1) * out).view(TOKENS, 2, -1).sum(-2, keepdim=True)),
}


@pytest.mark.parametrize("activation", SPELLINGS)
def test_other_spellings(activation):
    names, verdict = fused(SPELLINGS[activation])
    assert f", {activation}, " in verdict and "bmm" not in names


def test_one_expert_a_token():
    assert fused(moe(), top_k=1)[1].startswith("fused: MoE, top 1 of 4")


def test_two_blocks_in_a_row():
    names, _ = fused(lambda weights, x, *routing: moe()(weights, moe()(weights, x / 8, *routing), *routing))
    assert names.count("fused_experts") == 2 and "bmm" not in names


def test_a_negative_id_counts_from_the_end_as_it_does_in_the_model():
    assert "fused_experts" in fused(lambda weights, x, ids, routing: moe()(weights, x, ids - 2, routing))[0]


@pytest.mark.parametrize("fill", [0.0, 0.5])
def test_only_a_weight_of_zero_skips_an_expert(monkeypatch, fill):
    """transformers sends another rank's tokens to this rank's last expert, and weights them by zero."""
    seen, kernel = [], reference.fused_experts
    monkeypatch.setattr(reference, "fused_experts", lambda x, ids, *rest: seen.append(ids) or kernel(x, ids, *rest))
    fused(lambda weights, x, ids, routing: moe()(weights, x, ids.clamp(0, 1), routing.masked_fill(ids > 1, fill)))
    assert set(seen[0].flatten().tolist()) == ({0, 1} if fill else {-1, 0, 1})


def summed(out, routing):
    return (out.view(TOKENS, 2, -1) * routing[..., None]).sum(1)


NEAR_MISSES = {
    "such as a bias": moe(project=lambda *operands: project(*operands) + 1),
    "transposed": moe(project=lambda weight, rows, ids: rows[:, None].bmm(weight.mT.contiguous()[ids]).squeeze(1)),
    "two halves": moe(gate=lambda both: F.silu(both[:, ::2]) * both[:, 1::2]),
    "mul reads the gate": moe(gate=halves(lambda gate, up: gate * F.silu(up))),
    "sigmoid reads the gate": moe(gate=halves(lambda gate, up: gate.sigmoid() * up)),
    "the gate is read by": moe(gate=halves(lambda gate, up: F.silu(gate) * up * gate)),
    "div reads the activation": moe(gate=halves(lambda gate, up: F.silu(gate) / (up.clamp(min=1)))),
    "one limit": moe(gate=halves(lambda gate, up: F.silu(gate.clamp(max=1)) * up.clamp(-2, 2))),
    "clamped to one": moe(gate=halves(lambda gate, up: F.silu(gate.clamp(-1, 1)) * up.clamp(-1, 1))),
    "not clamped": moe(gate=halves(lambda gate, up: F.silu(gate.clamp(max=1)) * up.clamp(max=1))),
    "different ids": moe(second_ids=lambda ids: 3 - ids),
    "the same token": moe(copy=lambda x: x[None].expand(2, -1, -1).flatten(0, 1)),
    "projection is read by": moe(combine=lambda out, routing: summed(out, routing) + out[::2]),
    "one weight for each": moe(combine=lambda out, routing: (out.view(TOKENS, 2, -1) * routing[:, :1, None]).sum(1)),
    "mean reads": moe(combine=lambda out, routing: (out.view(TOKENS, 2, -1) * routing[..., None]).mean(1)),
    "sum reads": moe(combine=lambda out, routing: (out * routing.view(-1, 1)).view(2, TOKENS, -1).sum(0)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_stay_and_say_why(reason):
    names, verdict = fused(NEAR_MISSES[reason])
    assert names.count("bmm") == 2 and verdict.startswith("not fused: ") and reason in verdict


def test_the_op_never_has_less_precision_than_the_block():
    assert "fused_experts" in fused(moe(), dtype=torch.bfloat16)[0]
    assert "one dtype" in fused(moe(combine=summed), dtype=torch.bfloat16)[1]
    assert "no kernel computes in torch.float64" in fused(moe(), dtype=torch.float64)[1]


def test_experts_that_are_not_fused_run_as_routed_matmuls():
    model = oracle.one_layer(first_k_dense_replace=0, hidden_act="sigmoid")
    assert "model.layers.0.mlp.experts: not fused: sigmoid reads the gate" in str(mixpass.explain(model))
    subgraphs = oracle.assert_generates_alike(model).engine.runner.program.partition.subgraphs
    assert "".join(subgraph.code for subgraph in subgraphs).count("mixpass.routed_matmul") == 2
