"""The pass runs on the graphs that Inductor would get. Only the last two tests pay for its code generation."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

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

ROOT = Path(__file__).parents[1]
EXACT = {"atol": 1e-4, "rtol": 1e-4}
ATTENTION = ("scaled_dot_product", "aten.exp.", "_softmax")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Rewriter:
    """A backend that stops where Inductor would generate code. `graphs` are the forward graphs that ran."""

    def __init__(self, after_joint_passes=False, strict=True):
        self.graphs, self.after_joint_passes = [], after_joint_passes
        self.rewrite_graph = LatentAttentionPass(strict)

    def rewrite(self, module):
        if self.after_joint_passes:
            joint_graph_passes(module)
        self.rewrite_graph(module.graph)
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


def one_layer(**overrides):
    return zoo.build("deepseek_v3", num_hidden_layers=1, hidden_act="relu", **overrides)


def padded(batch, length):
    ids = torch.randint(zoo.VOCAB, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()}


@torch.no_grad()
def test_padded_batches_of_changing_shape():
    model, rewriter = one_layer(v_head_dim=24), Rewriter()  # values as wide as the keys take torch's fused op
    fast = torch.compile(model, backend=rewriter)
    for batch, length in (4, 32), (3, 9), (2, 300):  # the first has as many rows as heads, and tokens as the rank
        inputs = padded(batch, length)
        torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits, **EXACT)
    rewriter.check(graphs=2)


def test_gradients():
    model, rewriter = one_layer().train(), Rewriter()
    inputs = padded(2, 12)
    actual, expected = (
        torch.autograd.grad(run(**inputs).logits.square().mean(), list(model.parameters()))
        for run in (torch.compile(model, backend=rewriter), model)
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    rewriter.check(graphs=1)  # the backward graph computes the model's own attention again


@pytest.mark.parametrize(("cache", "graphs"), [("dynamic", 2), ("static", 2)])
def test_under_transformers_own_loop(cache, graphs):
    model, rewriter = one_layer(), Rewriter()
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    settings |= dict(cache_implementation=cache, **padded(2, 7))
    expected = model.generate(**settings)
    model.compile(backend=rewriter, dynamic=cache == "dynamic")
    torch.testing.assert_close(model.generate(**settings).logits, expected.logits, **EXACT)
    rewriter.check(graphs)


@pytest.mark.parametrize("spelling", user_attention.SPELLINGS)
@torch.no_grad()
def test_a_users_module_by_itself(spelling):
    mixer, rewriter = user_attention.build(spelling).model.layers[0].self_attn, Rewriter(after_joint_passes=True)
    hidden = torch.randn(2, 10, user_attention.HIDDEN, generator=torch.Generator().manual_seed(0))
    mask = torch.full((1, 1, 10, 10), -torch.inf).triu(1)
    torch.testing.assert_close(torch.compile(mixer, backend=rewriter)(hidden, mask), mixer(hidden, mask), **EXACT)
    rewriter.check(graphs=1)


@torch.no_grad()
def test_other_attention_is_refused_with_the_reason():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.BASE | {"num_hidden_layers": 1, "intermediate_size": 32}))
    with pytest.raises(mixpass.UnsupportedModelError, match=r"layers\.0\.self_attn: .* not linear up-projections"):
        torch.compile(model, backend=inductor.backend)(**padded(2, 9))


@torch.no_grad()
def test_the_pass_alone_leaves_other_attention_with_a_warning():
    mixer = user_attention.Mixer(user_attention.activation_on_keys)
    rewriter, hidden = Rewriter(strict=False), torch.randn(1, 5, user_attention.HIDDEN)
    with pytest.warns(UserWarning, match="as it is: .*each head's pass through"):
        torch.testing.assert_close(torch.compile(mixer, backend=rewriter)(hidden), mixer(hidden), **EXACT)


def test_the_uuid_follows_the_sources_and_the_settings(tmp_path):
    uuids = {LatentAttentionPass().uuid(), LatentAttentionPass().uuid(), LatentAttentionPass(strict=True).uuid()}
    for version in "12":
        (file := tmp_path / f"{version}.py").write_text(f"def rewrite(self, graph): return [] * {version}")
        uuids.add(type("Mine", (inductor.PatternPass,), {"rewrite": runpy.run_path(file)["rewrite"]})().uuid())
    assert len(uuids) == 4


def test_the_backend_is_found_with_no_import():
    script = """
        import sys, torch
        from tests import user_attention as user

        assert "mixpass" not in sys.modules
        mixer, hidden = user.Mixer(user.rope_first_is_causal), torch.randn(2, 9, user.HIDDEN)
        fast = torch.compile(mixer, backend="mixpass")
        with torch.no_grad():
            torch.testing.assert_close(fast(hidden), mixer(hidden))
            with torch.profiler.profile() as profile:
                fast(hidden)
        assert "mixpass::latent_attention" in {event.name for event in profile.events()}
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, check=True)


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/add_a_pattern.py"), run_name="__main__")
    assert capsys.readouterr().out.count("soft_cap runs") == 1
