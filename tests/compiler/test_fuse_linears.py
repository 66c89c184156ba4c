import torch
from torch import nn

from mixpass import ops
from tests import oracle


class Gated(nn.Module):
    """Linears on attention's input that come after it, and two that read one tensor before and after a change."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.gate, self.twice = nn.Linear(64, 64), nn.Linear(64, 64)
        self.left, self.right = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)

    def forward(self, hidden_states, **kwargs):
        out, weights = self.attention(hidden_states=hidden_states, **kwargs)
        changing, halves = hidden_states.exp(), hidden_states.unflatten(-1, (2, 32))
        before = self.twice(changing)
        after = self.twice(changing.sub_(1))
        extra = before - after + (self.left(halves) * self.right(halves)).flatten(2)
        return out * self.gate(hidden_states).sigmoid() + extra, weights


def test_fused_linears_keep_their_own_input_weight_and_bias():
    model = oracle.one_layer(num_hidden_layers=2, first_k_dense_replace=2)
    torch.manual_seed(0)
    for layer in model.model.layers:
        layer.self_attn = Gated(layer.self_attn)
    subgraphs = oracle.assert_generates_alike(model, backend="cpu").engine.runner.program.partition.subgraphs
    calls = [node for subgraph in subgraphs for node in subgraph.module.graph.nodes if node.target is ops.dense_matmul]
    calls = [node for node in calls if len(node.args[1]) > 1]
    assert [[bias is not None for bias in node.args[4]] for node in calls] == [
        [False, False, True],  # the queries, the latent and the gate
        [True, False],
        [False, False],
    ]
