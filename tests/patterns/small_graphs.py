"""Small graphs for the matchers, with weights that do not vary and inputs that do."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mixpass.compiler.canonical.canonicalize_attention import canonicalize_attention
from mixpass.compiler.canonical.lower_complex import lower_complex
from mixpass.compiler.canonical.normalize import normalize
from mixpass.patterns.graph import op_name, shape


@torch.no_grad()
def traced(call, weights, *inputs):
    """The normalised graph of `call(weights, *inputs)`, at the inputs' own sizes."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        graph = make_fx(torch.func.functionalize(call), tracing_mode="fake")(weights, *inputs).graph
    for at, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta["varies"] = at >= len(weights)
    normalize(graph)
    lower_complex(graph)
    canonicalize_attention(graph)
    return graph


def named(node):
    return node and f"{'input' if node.op == 'placeholder' else op_name(node)}{list(shape(node))}"
