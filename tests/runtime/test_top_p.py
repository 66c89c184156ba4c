import math

import pytest
import torch
from transformers import TopPLogitsWarper

from mixpass.runtime.top_p import quicker


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.99])
def test_it_keeps_the_tokens_that_transformers_keeps(top_p):
    torch.manual_seed(0)
    scores = torch.randn(24, 5003) * torch.linspace(0.1, 8, 24)[:, None]
    scores[::2] = scores[::2].bfloat16()  # many ties
    scores[0], scores[1, 40:], scores[2], scores[3, 7], scores[4, 9] = 1, -math.inf, -math.inf, math.nan, math.inf
    stock = TopPLogitsWarper(top_p)
    assert quicker(stock) is not stock
    torch.testing.assert_close(quicker(stock)(None, scores), stock(None, scores), rtol=0, atol=0, equal_nan=True)


def test_other_settings_stay_with_transformers():
    for stock in TopPLogitsWarper(0.5, min_tokens_to_keep=2), TopPLogitsWarper(0.5, filter_value=-9):
        assert quicker(stock) is stock


@pytest.mark.parametrize("top_p", [0.99999, 1])
def test_a_tail_lighter_than_the_rounding_of_the_whole_is_weighed_rightly(top_p):
    torch.manual_seed(0)
    scores = torch.randn(12, 32000) * torch.linspace(1, 6, 12)[:, None]
    stock = TopPLogitsWarper(top_p)
    differing = (quicker(stock)(None, scores) != stock(None, scores)).sum(1)
    assert differing.max() <= 1  # transformers' softmax sums in another order
