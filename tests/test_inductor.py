"""The pass runs on the graphs that Inductor would get. Only the tests marked so pay for its code generation."""

import pytest
import torch
import transformers as hf
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.joint_graph import joint_graph_passes

import mixpass
from mixpass import inductor
from mixpass.inductor import LatentAttentionPass
from tests import user_attention, zoo

EXACT = dict(atol=1e-4, rtol=1e-4)
ATTENTION = ("scaled_dot_product", "aten.exp.", "_softmax")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Rewriter:
    """A backend that stops where Inductor would generate code. `graphs` are the forward graphs that ran."""

    def __init__(self, after_joint_passes=False):
        self.graphs, self.after_joint_passes = [], after_joint_passes

    def rewrite(self, module):
        if self.after_joint_passes:
            joint_graph_passes(module)
        LatentAttentionPass(strict=True)(module.graph)
        module.graph.lint()
        module.recompile()
        return module

    def forward(self, module, _):
        self.graphs.append([str(node.target) for node in module.graph.nodes])
        return make_boxed_func(module.forward)

    def __call__(self, module, examples):
        return aot_autograd(
            inference_compiler=lambda graph, given: self.forward(self.rewrite(graph), given),
            partition_fn=lambda graph, *a, **k: min_cut_rematerialization_partition(self.rewrite(graph), *a, **k),
            fw_compiler=self.forward,
            bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )(module, examples)

    def check(self, graphs):
        """Each graph holds the op once, and nothing of the attention that it replaced."""
        assert [graph.count("mixpass.latent_attention.default") for graph in self.graphs] == [1] * graphs
        assert not [name for graph in self.graphs for name in graph if any(part in name for part in ATTENTION)]


def one_layer(attention="sdpa", **overrides):
    model = zoo.build("deepseek_v3", num_hidden_layers=1, hidden_act="relu", **overrides)
    model.set_attn_implementation(attention)
    return model


def padded(batch, length):
    ids = torch.randint(zoo.VOCAB, (batch, length), generator=torch.Generator().manual_seed(length))
    return dict(input_ids=ids, attention_mask=(torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long())


@pytest.mark.parametrize(
    ("attention", "value", "late"), [("sdpa", 20, False), ("sdpa", 24, False), ("eager", 20, True)]
)  # as wide as the keys, values take torch's fused op
@torch.no_grad()
def test_padded_batches_of_changing_shape(attention, value, late):
    model, rewriter = one_layer(attention, v_head_dim=value), Rewriter(late)
    fast = torch.compile(model, backend=rewriter)
    for batch, length in (4, 32), (3, 9), (2, 300):  # the first has as many rows as heads and tokens as the rank
        inputs = padded(batch, length)
        torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits, **EXACT)
    rewriter.check(graphs=2)


@torch.no_grad()
def test_dynamic_from_the_start_where_the_scale_is_an_input():
    model, rewriter = one_layer("eager"), Rewriter()
    inputs = padded(3, 11)
    fast = torch.compile(model, backend=rewriter, dynamic=True)
    torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits, **EXACT)
    rewriter.check(graphs=1)


@pytest.mark.parametrize("value", [20, 24])
def test_gradients(value):
    model, rewriter = one_layer(v_head_dim=value).train(), Rewriter()
    inputs = padded(2, 12)
    actual, expected = (
        torch.autograd.grad(run(**inputs, labels=inputs["input_ids"]).loss, list(model.parameters()))
        for run in (torch.compile(model, backend=rewriter), model)
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert rewriter.graphs[0].count("mixpass.latent_attention.default") == 1


@pytest.mark.parametrize(("cache", "graphs"), [("dynamic", 3), ("static", 2)])
def test_under_transformers_own_loop(cache, graphs):
    model, rewriter = one_layer(), Rewriter()
    settings = dict(max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    settings |= dict(cache_implementation=cache, **padded(2, 7))
    expected = model.generate(**settings)
    model.compile(backend=rewriter)
    torch.testing.assert_close(model.generate(**settings).logits, expected.logits, **EXACT)
    rewriter.check(graphs)


@pytest.mark.parametrize("spelling", user_attention.SPELLINGS)
@torch.no_grad()
def test_a_users_module_by_itself(spelling):
    mixer, rewriter = user_attention.build(spelling).model.layers[0].self_attn, Rewriter()
    hidden = torch.randn(2, 10, user_attention.HIDDEN, generator=torch.Generator().manual_seed(0))
    mask = torch.full((1, 1, 10, 10), -torch.inf).triu(1)
    torch.testing.assert_close(torch.compile(mixer, backend=rewriter)(hidden, mask), mixer(hidden, mask), **EXACT)
    rewriter.check(graphs=1)


@torch.no_grad()
def test_other_attention_is_refused_with_the_reason():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.BASE | dict(num_hidden_layers=1, intermediate_size=32)))
    with pytest.raises(mixpass.UnsupportedModelError, match=r"layers\.0\.self_attn: .* not linear up-projections"):
        torch.compile(model, backend=inductor.backend)(**padded(2, 9))
