import pytest
import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from mixpass.compiler.passes.low_rank import split_low_rank
from tests.patterns.small_graphs import traced

SHAPES = {"w": (5, 6), "b": (5, 2), "a": (2, 6), "bias": (5,), "W": (4, 5, 6), "B": (4, 5, 2), "A": (4, 2, 6)}
CALLS = {
    "linear": (1, lambda p, x, ids: F.linear(x, p["b"] @ p["a"] / 4 + p["w"], p["bias"])),
    "two updates": (1, lambda p, x, ids: F.linear(x, p["w"] + p["b"] @ p["a"] + p["b"].flip(0) @ p["a"] * 3)),
    "experts": (1, lambda p, x, ids: p["W"].baddbmm(p["B"], p["A"], alpha=2)[ids].bmm(x[..., None])),
    "transposed": (1, lambda p, x, ids: x[:, None].bmm((p["W"].mT + p["A"].mT.bmm(p["B"].mT))[ids])),
    "scaled base": (0, lambda p, x, ids: p["W"].baddbmm(p["B"], p["A"], beta=2)[ids].bmm(x[..., None])),
    "broadcast update": (0, lambda p, x, ids: F.linear(x, p["w"] + p["b"][:1] @ p["a"])),
    "multiplied": (0, lambda p, x, ids: F.linear(x, p["w"] * (p["b"] @ p["a"]))),
}


@pytest.mark.parametrize(("matches", "call"), CALLS.values(), ids=CALLS)
def test_the_result_is_the_same(matches, call):
    torch.manual_seed(0)
    operands = {name: torch.randn(shape) for name, shape in SHAPES.items()}, torch.randn(7, 6), torch.arange(7) % 4
    graph = traced(call, *operands)
    assert split_low_rank(graph) == matches
    torch.testing.assert_close(GraphModule({}, graph)(*operands), call(*operands))
