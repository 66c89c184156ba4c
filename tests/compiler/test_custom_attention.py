import pytest

import mixpass
from tests import user_attention
from tests.agreement import EXACT, assert_agrees


@pytest.mark.parametrize("spelling", user_attention.SPELLINGS)
def test_a_users_own_attention_is_served(spelling):
    model = user_attention.build(spelling)
    assert_agrees(mixpass.compile(model, **EXACT), model)


def test_a_position_bias_is_refused():
    with pytest.raises(mixpass.UnsupportedModelError, match=r"self_attn: its mask cannot be proved causal: .*slopes"):
        mixpass.compile(user_attention.build(user_attention.alibi), **EXACT)
