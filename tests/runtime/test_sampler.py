import math

import pytest
import torch
import transformers as hf

from mixpass.runtime import sampler
from mixpass.runtime.filters import merged
from mixpass.runtime.request import Request
from mixpass.runtime.settings import SamplingSettings


def test_a_draw_is_that_of_multinomial():
    probabilities = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0)).softmax(-1)
    torch.manual_seed(1)
    expected = torch.multinomial(probabilities, 1)[:, 0]
    torch.manual_seed(1)
    assert torch.equal(sampler.draw(probabilities), expected)


@pytest.mark.parametrize("vocabulary", [2 * sampler.BLOCK, 2 * sampler.BLOCK + 9])
def test_drawing_by_blocks_is_fair(vocabulary):
    torch.manual_seed(0)
    chances = torch.zeros(vocabulary)
    chances[[0, 1, sampler.BLOCK - 1, sampler.BLOCK, -1]] = torch.tensor([0.1, 0.4, 0.05, 0.15, 0.3])
    shares = sampler._unseeded(chances.log().expand(8000, -1)).bincount(minlength=vocabulary) / 8000
    assert torch.equal(shares > 0, chances > 0) and (shares - chances).abs().max() < 0.02


def test_a_row_that_allows_no_token():
    scores = torch.full((4, 600), -math.inf)
    scores[0, 599], scores[1, 300], scores[2, 300] = 0, math.nan, math.inf
    assert sampler._unseeded(scores).tolist() == [599, -1, -1, -1]


def test_unlike_rows_go_through_their_filters_in_one_pass():
    kinds = hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper
    numbers = [(0.5, 40, 0.9, 0.01), (2.0, 2**62, 0.3, 0.5), (0.25, 1, 0.99, 0.0), (4.0, 500, 0.8, 0.9)]
    rows = [SamplingSettings(filters=tuple(kind(n) for kind, n in zip(kinds, own, strict=True))) for own in numbers]
    scores = torch.randn(len(rows), 600, generator=torch.Generator().manual_seed(0))
    assert len({row.filters_kind for row in rows}) == 1
    expected = [hf.LogitsProcessorList(row.filters)(None, own[None]) for row, own in zip(rows, scores, strict=True)]
    for each in merged(rows, sampler._Outbox(scores.device).put_floats):
        scores = each(None, scores)
    assert torch.equal(scores, torch.cat(expected))


def test_equal_top_logprobs_come_in_the_order_of_their_ids():
    def row(count):
        request = Request(engine=None, ids=[1], max_length=2, prompt_length=1, settings=None, shown_prompt=[1])
        request.num_logprobs = count
        return sampler.LogitsRow(request, SamplingSettings(), 1, None, ())

    logits = torch.randint(3, (1, 600), generator=torch.Generator().manual_seed(0)).float().expand(2, -1)
    assert list(sampler.sample(logits, [row(5), row(20)]).logprobs[0][1]) == (logits[0] == 2).nonzero()[:5, 0].tolist()
