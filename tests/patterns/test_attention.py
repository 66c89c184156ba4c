import itertools

import pytest
import torch

from mixpass.patterns.attention import match_attention
from mixpass.patterns.graph import Refusal
from mixpass.patterns.scores import attention_softmaxes
from tests import user_attention as user
from tests.patterns.small_graphs import named, traced
from tests.snapshots import assert_expected_inline


def match(spelling, batch=2, length=7):
    mixer = user.Mixer(spelling)
    graph = traced(
        lambda weights, *inputs: torch.func.functional_call(mixer, weights, inputs)[0],
        dict(mixer.state_dict()),
        torch.empty(batch, length, user.HIDDEN),
        torch.empty(1, 1, length, length),
    )
    (softmax,) = attention_softmaxes(graph)
    return match_attention(softmax)


def describe(found):
    latent = next((node for node, _ in found.cached.rows[0].inputs), None)
    lines = [f"sizes {found.sizes}, latent {named(latent)}, {len(found.masks)} mask"]
    for role, product in [*(("keys", product) for product in found.products), ("values", found.output)]:
        runs = [list(run) for _, run in itertools.groupby(product.columns, key=lambda column: column.leaves)]
        parts = [f"  {len(run)} of {named(run[0].leaves[0].node)} from {run[0].index}" for run in runs]
        swapped = ", swapped" * product.swapped
        lines += [f"{role} times {product.factor:.3g}, rows {product.order.axes[:3]}{swapped}", *parts]
    return "\n".join(lines)


def test_rope_first():
    assert_expected_inline(
        describe(match(user.rope_first_is_causal)),
        """\
sizes (2, 4, 7, 7), latent getitem[2, 7, 32], 1 mask
keys times 0.204, rows (0, 1, 2)
  4 of sub[2, 7, 1, 4] from (0, 0, 0, 0)
  4 of add[2, 7, 1, 4] from (0, 0, 0, 0)
  16 of addmm[14, 64] from (0, 16, 32, 48)
values times 1, rows (0, 1, 2)
  20 of addmm[14, 80] from (0, 20, 40, 60)""",
    )


def test_absorbed():
    assert_expected_inline(
        describe(match(user.absorbed_two_terms)),
        """\
sizes (2, 7, 4, 7), latent None, 1 mask
keys times 0.17, rows (0, 1, 2)
  32 of getitem[2, 7, 32] from (0, 0, 0, 0, 0, 0, 0)
keys times 0.17, rows (0, 1, 2)
  4 of sub[2, 7, 1, 4] from (0, 0, 0, 0, 0, 0, 0)
  4 of add[2, 7, 1, 4] from (0, 0, 0, 0, 0, 0, 0)
values times 1, rows (0, 1, 2)
  32 of getitem[2, 7, 32] from (0, 0, 0, 0, 0, 0, 0)""",
    )


def test_transposed():
    assert_expected_inline(
        describe(match(user.keys_before_queries)),
        """\
sizes (2, 4, 7, 7), latent getitem[2, 7, 32], 1 mask
keys times 0.17, rows (0, 1, 2), swapped
  16 of addmm[14, 64] from (0, 16, 32, 48)
  4 of sub[2, 7, 1, 4] from (0, 0, 0, 0)
  4 of add[2, 7, 1, 4] from (0, 0, 0, 0)
values times 1, rows (0, 1, 2), swapped
  20 of addmm[14, 80] from (0, 20, 40, 60)""",
    )


def test_fixed_sizes_with_half_a_billion_scores():
    assert match(user.einsum_tokens_first, batch=512, length=512).sizes == (512, 4, 512, 512)


def keys_shuffled_by_a_reshape(m, *parts):
    q, k, v = user.expanded(m, *parts[:-1])
    return user.attend(q, k.unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3), v)


def heads_mixed_after_the_softmax(m, *parts):
    return user.attend(*user.expanded(m, *parts[:-1]), softmax=lambda s: s.softmax(-1).roll(1, dims=1))


def masked_with_zero(m, *parts):
    return user.attend(*user.expanded(m, *parts[:-1]), lambda s: s.masked_fill(user.future(s), 0.0))


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        (user.soft_capped, "both soft-capped scores and a bias"),
        (user.activation_on_keys, "each head's pass through silu"),
        (user.norm_on_keys, "each head's pass through mul"),
        (user.rope_differs_by_head, "each head's pass through mul"),
        (user.softmax_over_queries, "softmax is not over the keys"),
        (user.multi_query, "separate projections that all heads share"),
        (keys_shuffled_by_a_reshape, "keys are shuffled"),
        (heads_mixed_after_the_softmax, "do not go straight into a matmul with values"),
        (masked_with_zero, "does not hide them"),
    ],
)
def test_near_misses_are_not_one_latent(spelling, reason):
    refusal = match(spelling, length=8)
    assert isinstance(refusal, Refusal) and reason in refusal.reason
