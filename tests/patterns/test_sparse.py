"""The selection, indexer and grouping patterns."""

import pytest
import torch
import torch.nn.functional as F

from mixpass.patterns.graph import Refusal, aten
from mixpass.patterns.grouping import match_groupings
from mixpass.patterns.indexer import match_indexer
from mixpass.patterns.selection import match_selection, shows_complete_groups
from tests.patterns.tracing import WIDTH, Traced
from tests.snapshots import assert_expected_inline


def index_scores(x, activation=torch.relu, scale=0.5, key_heads=1):
    query, keys = x.view(1, -1, 2, 4), x[..., :4].tanh()
    dots = query @ keys.mT.unsqueeze(1) if key_heads == 1 else torch.einsum("bthd,bshd->bths", query, query.tanh())
    return (activation(dots * scale) * x[..., :2, None]).sum(dim=2)


def top_k_mask(x, visible=lambda q, k: k <= q, largest=True, always=lambda q, k: k < 0):
    positions = torch.arange(x.shape[1])
    allowed = visible(positions[:, None], positions)
    scores = index_scores(x).masked_fill(~allowed, -torch.inf)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(2, scores.topk(6, largest=largest).indices, True)
    return torch.where(chosen & allowed | always(positions[:, None], positions), 0.0, -torch.inf).unsqueeze(1)


def test_selection_and_indexer():
    traced = Traced(top_k_mask)
    selection = match_selection(traced.result, traced.trials)
    indexer = match_indexer(selection.scores)
    assert_expected_inline(
        f"top {selection.top_k} of {traced.show(selection.scores)}, ratio {selection.ratio}, tail {selection.tail}\n"
        f"{indexer.heads} heads of {indexer.width} on {traced.show(indexer.keys)}, times {indexer.factor}",
        """\
top 6 of sum[1, T, T], ratio 1, tail False
2 heads of 4 on tanh[1, T, 4], times 0.5""",
    )


@pytest.mark.parametrize(
    "change",
    [
        {"visible": lambda q, k: k <= q + 1},
        {"visible": lambda q, k: (k <= q) & (q - k < 700)},
        {"visible": lambda q, k: (k <= q) & ((q // 64 < 4) | (k > 0))},
        {"largest": False},
        {"always": lambda q, k: k == q},
    ],
    ids=["looks ahead", "windowed", "late blocks", "bottom k", "always itself"],
)
def test_other_selections_are_refused(change):
    traced = Traced(lambda x: top_k_mask(x, **change))
    with pytest.raises(Refusal, match="not the top-k of causal scores"):
        match_selection(traced.result, traced.trials)


@pytest.mark.parametrize("change", [{"activation": torch.sigmoid}, {"scale": -0.5}, {"key_heads": 2}])
def test_other_indexers_are_refused(change):
    scores = Traced(lambda x: index_scores(x, **change)).result
    with pytest.raises(Refusal, match="not a weighted sum"):
        match_indexer(scores)


@pytest.mark.parametrize(("ahead", "expected"), [(1, True), (0, False), (2, False)])
def test_complete_groups(ahead, expected):
    def mask(x):
        complete = (torch.arange(x.shape[1])[:, None] + ahead) // 4
        return torch.where(torch.arange((x.shape[1] + 3) // 4) < complete, 0.0, -torch.inf)[None, None]

    traced = Traced(mask)
    assert shows_complete_groups(traced.result, 4, traced.trials) is expected


def groupings(first_slot=4, fill=0.0, change=lambda groups: groups):
    def grouped(x):
        room = 8 + (x.shape[1] + 3) // 4 * 4
        slots = (torch.arange(x.shape[1]) + first_slot)[None, :, None].expand_as(x)
        return F.relu(change(x.new_full((1, room, WIDTH), fill).scatter_add(1, slots, x).unfold(1, 8, 4).mT)[:, :-1])

    traced = Traced(grouped)
    (scatter,) = traced.graph.find_nodes(op="call_function", target=aten.scatter_add.default)
    return [f"{traced.show(m.groups)}, ratio {m.ratio}, span {m.span}" for m in match_groupings(scatter, traced.trials)]


def test_grouping():
    assert_expected_inline(str(groupings()), """['slice[1, ((T + 3)//4), 8, 8], ratio 4, span 8']""")


@pytest.mark.parametrize(
    "change", [{"first_slot": 3}, {"first_slot": 0}, {"fill": 1.0}, {"change": lambda groups: groups.mT}]
)
def test_other_groupings_do_not_match(change):
    assert groupings(**change) == []
