import pytest
import torch

import mixpass
from mixpass import ops
from mixpass.compiler.trace import capture
from mixpass.patterns.graph import op_name
from tests import oracle
from tests.snapshots import assert_expected_inline


def dense(layers):
    return oracle.one_layer(num_hidden_layers=layers, first_k_dense_replace=layers)


def test_explain():
    assert_expected_inline(
        str(mixpass.explain(oracle.shared_model("deepseek_v3"))),
        """\
model.layers.0.self_attn: rewritten: MLA, dense causal; 4 heads, latent 32, rope 8, nope 16, value 20
model.layers.1.self_attn: rewritten: MLA, dense causal; 4 heads, latent 32, rope 8, nope 16, value 20
model.layers.1.mlp.experts: fused: MoE, top 2 of 4 experts; hidden 64, intermediate 32, silu, float32 weights
2 attention layers run through the split op.""",
    )


def test_the_program_between_its_subgraphs():
    program = oracle.exact(oracle.shared_model("deepseek_v3")).engine.runner.program
    calls = [node for node in program.partition.main.graph.nodes if op_name(node) not in ("getitem", node.target)]
    names = [f"subgraph {node.args[0].args[1]}" if op_name(node) == "call" else op_name(node) for node in calls]
    assert_expected_inline(
        "\n".join(names),
        """\
subgraph 0
with_embeddings
subgraph 1
subgraph 2
split_attention
subgraph 3
subgraph 2
split_attention
keep_rows
keep_rows
subgraph 4
subgraph 5
keep_rows
subgraph 6""",
    )


def test_identical_layers_are_traced_once_and_share_their_code(monkeypatch):
    copied = []
    monkeypatch.setattr(
        capture, "copy_layer", lambda *args, real=capture.copy_layer: copied.append(args[2]) or real(*args)
    )
    shallow, deep = (oracle.assert_generates_alike(dense(layers)).engine.stats.compilations for layers in (1, 5))
    assert shallow == deep and copied == [f"model.layers.{index}" for index in (1, 2, 3, 4)]


def test_layers_that_differ_in_one_number_are_not_taken_for_identical():
    model = dense(3)
    model.model.layers[2].self_attn.scaling *= 1.01
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-3
    oracle.assert_generates_alike(model)


def test_layers_that_pass_a_value_on_the_side():
    model, side = dense(3), {}

    def hook(_, __, out):
        side["last"] = out

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(hook)
    model.model.norm.register_forward_hook(lambda _, __, out: out + side["last"])
    with pytest.warns(UserWarning, match=r"model\.layers\.0\.mlp has a forward hook"):
        oracle.assert_generates_alike(model)


def test_only_the_rows_that_need_logits_go_on_after_the_last_attention():
    engine = oracle.exact(oracle.shared_model("deepseek_v3"), backend="cpu").engine
    for prompt in oracle.prompts(30, 20):
        engine.submit(prompt, max_new_tokens=1)
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.step()
    rows = [event.input_shapes[0][0] for event in profile.events() if event.name == "mixpass::dense_matmul"]
    assert rows == [50] * 7 + [2] * 4  # The last four are the last layer's output and shared expert, and the head.


def test_linears_that_share_an_input_are_one_call():
    subgraphs = oracle.exact(
        oracle.shared_model("deepseek_v3"), backend="cpu"
    ).engine.runner.program.partition.subgraphs
    calls = [node for subgraph in subgraphs for node in subgraph.module.graph.nodes if node.target is ops.dense_matmul]
    calls = [node for node in calls if len(node.args[1]) > 1]
    # The queries with the latent, gate with up, and the shared expert's gate and up with the router.
    assert [len(node.args[1]) for node in calls] == [2, 2, 3]
