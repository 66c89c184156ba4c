import pytest

import mixpass
from tests import user_attention
from tests.agreement import EXACT, assert_agrees


@pytest.mark.parametrize("spelling", user_attention.SPELLINGS)
def test_a_users_own_attention_is_served(spelling):
    model = user_attention.build(spelling)
    assert_agrees(mixpass.compile(model, **EXACT), model)


@pytest.mark.parametrize("variant", user_attention.VARIANTS)
def test_a_variant_equals_its_own_forward(variant):
    model = user_attention.build(variant)
    fast = mixpass.compile(model, **EXACT | {"backend": "cpu"})
    assert user_attention.VARIANTS[variant] in str(fast.engine.runner.program.kinds[0])
    assert_agrees(fast, model)
    assert fast.engine.stats.mixed_steps


def test_explain_gives_the_cost_of_a_latent_that_cannot_be_absorbed():
    report = str(mixpass.explain(user_attention.build(user_attention.activation_on_keys)))
    assert user_attention.UNABSORBED in report and "pass through silu" in report


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        (user_attention.alibi, r"its mask cannot be proved causal: .*slopes"),
        (user_attention.keys_mixed_with_the_last_tokens, "tokens"),
        (user_attention.capped_after_the_mask, "soft-capped after they are masked"),
        (user_attention.only_a_part_capped, "only a part of its scores is soft-capped"),
        (user_attention.a_scale_for_each_key, "its scores pass through"),
    ],
)
def test_a_variant_that_cannot_be_paged_is_refused(variant, reason):
    with pytest.raises(mixpass.UnsupportedModelError, match=f"self_attn: .*{reason}"):
        mixpass.compile(user_attention.build(variant), **EXACT)
