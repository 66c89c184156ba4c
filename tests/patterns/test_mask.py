import pytest
import torch

from mixpass.patterns.graph import Refusal
from mixpass.patterns.mask import bias_formula, causal_window
from tests.patterns.tracing import Traced
from tests.snapshots import assert_expected_inline

LOWEST = torch.finfo(torch.float32).min


def traced(bias):
    """`bias(q, k)` of the positions as a column and as a row."""

    def mask(x):
        positions = torch.arange(x.shape[1])
        return bias(positions[:, None], positions[None]).expand(1, 1, x.shape[1], x.shape[1])

    return Traced(mask).result


def shown(visible):
    return lambda q, k: torch.where(visible(q, k), 0.0, -torch.inf)


@pytest.mark.parametrize(
    ("bias", "window"),
    [
        (shown(lambda q, k: k <= q), 0),
        (shown(lambda q, k: ~(q + 1 <= k)), 0),
        (lambda q, k: torch.full((q.shape[0], q.shape[0]), LOWEST).triu(1), 0),
        (lambda q, k: (1 - torch.ones(q.shape[0], q.shape[0]).tril()) * -1e4, 0),
        (shown(lambda q, k: (k <= q) & (k > q - 65_536)), 65_536),
        (shown(lambda q, k: q == k), 1),
    ],
)
def test_causal(bias, window):
    node = traced(bias)
    assert causal_window(node, node) == window


@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        (shown(lambda q, k: k <= q + 1), "see later tokens"),
        (shown(lambda q, k: (k <= q) | (k > q + 50_000)), "see later tokens"),
        (shown(lambda q, k: (k <= q) | (k < 4)), "more than the distance"),
        (shown(lambda q, k: (k <= q) & (k // 8192 == q // 8192)), "more than the distance"),
        (shown(lambda q, k: k < q), "out of turn"),
        (shown(lambda q, k: (k <= q) & (q - k != 3000)), "out of turn"),
        (lambda q, k: torch.where(k <= q, 0.0, -5.0), "should only hide"),
        (lambda q, k: torch.where(k <= q, (k - q) * 0.5, LOWEST), "changes with the head or the position"),
        (shown(lambda q, k: (k <= q) & (k % 2 == 0)), "cannot be proved causal: it uses remainder"),
    ],
)
def test_near_misses(bias, reason):
    node = traced(bias)
    with pytest.raises(Refusal, match=reason):
        causal_window(node, node)


def test_formula():
    assert_expected_inline(
        str(bias_formula(traced(shown(lambda q, k: (k <= q) & (k > q - 128))))),
        """Piecewise((0.0, (key - query <= 0) & (key - query > -128)), (-oo, True))""",
    )
