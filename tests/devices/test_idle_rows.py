import pytest
import torch

from mixpass.compiler.passes.skip_idle_rows import routed_linear_unless
from mixpass.patterns.graph import aten
from mixpass.patterns.idle_rows import match_idle_rows
from tests.patterns.tracing import WIDTH, Traced


def weighted(combine, fill=0.0):
    """Two rows for each token, which `exp` stands for the experts on."""

    def function(x):
        idle = x[0, :, :2].flatten() > 0
        weights = x[0, :, 2:4].flatten().masked_fill(idle, fill)
        return combine(x[0].repeat_interleave(2, dim=0).exp(), weights)

    graph = Traced(function).graph
    (rows,) = graph.find_nodes(op="call_function", target=aten.exp.default)
    return match_idle_rows(rows, set())


def summed(rows, weights):
    return (rows.view(-1, 2, rows.shape[1]) * weights.view(-1, 2, 1)).sum(1)


def test_rows_that_are_weighted_by_zero_are_idle():
    assert weighted(lambda rows, weights: summed(rows[:, :4].sigmoid() * rows[:, 4:], weights)).target is aten.gt.Scalar


STILL_USED = {
    "read elsewhere": lambda rows, weights: summed(rows, weights) + rows.view(-1, 2, WIDTH)[:, 0],
    "moved first": lambda rows, weights: summed(rows.view(-1, 2, WIDTH).flip(1).flatten(0, 1), weights),
    "weights moved": lambda rows, weights: summed(rows, weights.view(-1, 2).flip(1)),
    "weights by column": lambda rows, weights: rows[:, :2].reshape(-1, 2, 2) * weights.view(-1, 1, 2),
    "added": lambda rows, weights: rows + weights[:, None],
}


@pytest.mark.parametrize("combine", STILL_USED.values(), ids=STILL_USED)
def test_other_rows_are_not(combine):
    assert weighted(combine) is None


def test_only_zero_makes_a_row_idle():
    assert weighted(summed, fill=0.5) is None


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("idle", [[False, True, False, True, True], [True] * 5], ids=["some", "all"])
def test_the_op(backend, idle):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(5, 16, generator=generator), torch.randn(3, 32, 16, generator=generator)
    operands = x, torch.tensor(idle), torch.tensor([2, 2, 0, 1, 2]), weight
    expected = torch.einsum("ti,toi->to", x, weight[operands[2]]) * ~operands[1][:, None]
    actual = routed_linear_unless(*(each.to(device) for each in operands), None, [], 1, backend)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
