"""What cannot be proved is refused, with the layer and the reason."""

import itertools

import pytest
import torch

import mixpass
from tests import oracle, zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*has a forward hook")


def refusal(model):
    with pytest.raises(mixpass.UnsupportedModelError) as caught:
        oracle.exact(model)
    return str(caught.value)


def after_mlp(change, layers=1):
    model = oracle.one_layer(num_hidden_layers=layers, first_k_dense_replace=layers)
    model.model.layers[-1].mlp.register_forward_hook(lambda _, __, out: change(out))
    return model


def test_each_refused_layer_is_named():
    model = zoo.build("llama", num_hidden_layers=2, is_causal=False)
    assert "not causal" in refusal(model)
    report = mixpass.explain(model)
    assert not report.supported and [finding.path for finding in report.findings] == [
        f"model.layers.{i}.self_attn" for i in (0, 1)
    ]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_bidirectional_model(attention):
    model = oracle.one_layer(is_causal=False)
    model.set_attn_implementation(attention)
    assert "not causal" in refusal(model)


def test_one_layer_among_like_ones_mixes_tokens():
    assert "model.layers.2.mlp: cumsum mixes tokens outside attention" in refusal(
        after_mlp(lambda x: x.cumsum(1), layers=3)
    )


def test_a_branch_on_the_length():
    assert "model.layers.0.mlp: it takes another branch at 300 tokens" in refusal(
        after_mlp(lambda x: x * 2 if x.shape[1] == 300 else x)
    )


def test_a_branch_on_the_data():
    assert "model.layers.0.mlp: it cannot be captured" in refusal(after_mlp(lambda x: x * 2 if x.sum() > 0 else x))


def test_a_forward_that_keeps_a_tensor():
    total = torch.zeros(())
    assert "model.layers.0.mlp" in refusal(after_mlp(lambda x: x + total.add_(1)))
    assert total == 0


def test_state_that_no_trace_shows_fails_the_probe():
    calls = itertools.count(1)
    assert "on a probe" in refusal(after_mlp(lambda x: x * next(calls)))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1.3 if x.shape[1] == 1 else x,
        lambda x: x if x.numel() > x.shape[-1] else x * 1.0001,
        lambda x: x * min(2, x.shape[1]),
        lambda x: x if x.shape[1] - 1 else x.view(1, 1, 64),  # which cannot be traced at another length
    ],
)
def test_a_branch_for_single_tokens(change):
    assert "model.layers.0.mlp: it computes something else for one token" in refusal(after_mlp(change).bfloat16())


def test_a_branch_for_single_tokens_in_an_indexer():
    model = oracle.one_layer("deepseek_v32", mlp_layer_types=["dense"])
    model.model.layers[0].self_attn.indexer.wk.register_forward_hook(lambda _, __, k: -k if k.shape[1] == 1 else k)
    assert "indexer.wk: it computes something else for one token" in refusal(model)


class DoubledUpTo(torch.nn.Module):
    """Leaves alone the lengths that the probe runs."""

    def __init__(self, inner, longest):
        super().__init__()
        self.inner, self.longest = inner, longest

    def forward(self, x):
        return self.inner(x) * 2 if self.longest >= x.shape[1] > 20 else self.inner(x)


def test_a_branch_on_the_length_that_only_one_of_two_like_layers_takes():
    model = oracle.one_layer(num_hidden_layers=2, first_k_dense_replace=2)
    for layer, longest in zip(model.model.layers, [0, 300], strict=True):
        layer.mlp = DoubledUpTo(layer.mlp, longest)
    assert "model.layers.1.mlp: it takes another branch" in refusal(model)


class DoubledIfListed(DoubledUpTo):
    def forward(self, x):
        return self.inner(x) * 2 if x.shape[1] in self.longest else self.inner(x)


class DoubledByNumber(DoubledUpTo):
    def forward(self, x):
        return self.inner(x) * 2 if self.layer_idx == 1 and x.shape[1] == 64 else self.inner(x)


@pytest.mark.parametrize(("kind", "settings"), [(DoubledIfListed, [(0,), (64,)]), (DoubledByNumber, [0, 0])])
def test_layers_that_differ_in_a_tuple_or_read_their_number_are_each_traced(kind, settings):
    model = oracle.one_layer(num_hidden_layers=2, first_k_dense_replace=2)
    for number, layer in enumerate(model.model.layers):
        layer.mlp = kind(layer.mlp, settings[number])
        layer.mlp.layer_idx = number if kind is DoubledByNumber else 0
    assert "model.layers.1.mlp: it takes another branch at 64 tokens" in refusal(model)


def test_a_top_k_excuses_no_branch_in_another_module():
    model = oracle.one_layer("deepseek_v32", mlp_layer_types=["dense"], index_topk=100)
    model.model.layers[0].mlp = DoubledUpTo(model.model.layers[0].mlp, 60)
    assert "model.layers.0.mlp: it takes another branch" in refusal(model)


def test_an_indexer_that_does_more_than_skip_its_padding_for_whole_blocks(monkeypatch):
    model = oracle.one_layer("minimax_m3_vl", layer_types=["indexed_attention"], mlp_layer_types=["dense"])
    indexer = model.model.layers[0].self_attn.indexer
    forward = type(indexer).forward

    def changed(self, hidden_states, *args, **kwargs):
        whole = hidden_states.shape[1] % self.block_size == 0
        return forward(self, hidden_states.abs() if whole else hidden_states, *args, **kwargs)

    monkeypatch.setattr(type(indexer), "forward", changed)
    assert "indexer: it takes another branch at 20 tokens" in refusal(model)


@pytest.mark.filterwarnings("ignore:.*runs untraced")
def test_a_weight_read_in_python_is_read_in_each_step():
    weight = torch.ones(3)
    engine = oracle.exact(model := after_mlp(lambda x: x * weight.tolist()[0])).engine
    for _ in range(2):
        oracle.assert_same(oracle.together(engine, [[3, 4]], [2]), [oracle.greedy(model, [3, 4], 2)])
        weight.mul_(3)


def test_embeddings_that_do_not_stand_for_ids():
    model = oracle.one_layer()
    inner, forward = model.model, model.model.forward
    inner.embed_tokens = torch.nn.Sequential(inner.embed_tokens)

    def scales_lookups(input_ids=None, inputs_embeds=None, **kwargs):
        return forward(
            inputs_embeds=inputs_embeds if input_ids is None else inner.embed_tokens(input_ids) * 12, **kwargs
        )

    inner.forward = scales_lookups
    engine = oracle.assert_generates_alike(model).engine
    with pytest.raises(mixpass.RequestError, match="cannot take inputs_embeds"):
        engine.submit(inputs_embeds=torch.ones(3, 64), max_new_tokens=1)


def test_a_single_head_is_served():
    oracle.assert_generates_alike(oracle.one_layer(num_attention_heads=1, num_key_value_heads=1))
