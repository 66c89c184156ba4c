"""The rule for draft lengths, and prompt lookup, on token sequences alone."""

import random
import re
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest

from mixpass.hf.loading.pretrained import load_model
from mixpass.runtime.drafting.cost import StepCost
from mixpass.runtime.drafting.lengths import Offer, draft_lengths
from mixpass.runtime.drafting.lookup import PromptLookup
from tests import zoo

# DeepSeek-V2-Lite in int4 on a CPU
MOE = StepCost(overhead=3e-3, dense=0.025, experts=0.27, routed_share=6 / 64, ridge_rows=5, per_key=4e-6)


def speedup(prompt, answer, cost=MOE):
    """By the cost's own estimate, and the drafts that were sent."""
    ids, whole, lookup, seconds, sent = list(prompt), prompt + answer, PromptLookup(prompt), 0, 0
    while len(ids) < len(whole):
        (count,) = draft_lengths([Offer(len(ids), islice(lookup.rates(ids), 16))], [len(ids)], cost, 512)
        seconds, sent = seconds + cost.matmuls(1 + count), sent + count
        for guess in [*lookup.drafts(ids, count), None]:
            ids += whole[len(ids) : len(ids) + 1]
            if guess != ids[-1]:
                break
    return len(answer) * cost.matmuls(1) / seconds, sent


def noise(length, vocabulary, seed=0):
    return random.Random(seed).choices(range(vocabulary), k=length)


@pytest.mark.parametrize("vocabulary", [3, 8, 50, 5000])
def test_matches_that_predict_nothing_cost_next_to_nothing(vocabulary):
    assert speedup(noise(2000, vocabulary), noise(500, vocabulary, 1))[0] > 0.96


def test_a_copy_is_drafted_even_after_a_long_stretch_of_misses():
    prompt, misses = noise(300, 50), noise(300, 50, 1)
    assert speedup(prompt, prompt)[0] > 2
    assert speedup(prompt, misses + prompt)[1] - speedup(prompt, misses)[1] > 250


def test_lengths_follow_the_cost_of_a_row():
    def lengths(cost=MOE, requests=1, length=100, rate=0.7, budget=4096, draft_model=None):
        offers = [Offer(length, [rate] * 16, draft_model)] * requests
        return draft_lengths(offers, [length] * requests, cost, budget)

    dense, gpu = replace(MOE, experts=0.0), replace(MOE, experts=0.0, ridge_rows=64)
    assert 0 < lengths()[0] < lengths(dense)[0] < lengths(gpu)[0]
    assert lengths(rate=0.2) == lengths(length=100_000) == [0] and not any(lengths(dense, requests=64))
    assert lengths(replace(MOE, top_keys=512), length=20_000) > [0]
    assert lengths(draft_model=MOE) == [0] < lengths(draft_model=replace(dense, overhead=0.0, dense=0.004))
    assert lengths(replace(gpu, unreplayed=lambda requests, rows: 0.1 * (rows > requests))) == [0]
    assert sum(lengths(gpu, requests=3, budget=8)) == 5


def test_the_likeliest_drafts_of_a_batch_go_first():
    offers = [Offer(10, [rate] * 4) for rate in (0.2, 0.99, 0.2)]
    assert draft_lengths(offers, [10] * 3, MOE, 512) == [0, 4, 0]


@pytest.mark.parametrize("seed", range(20))
def test_lookup_continues_the_latest_longest_match(seed):
    ids = [200_000 * token for token in noise(2 + 3 * seed, 3, seed)]
    ends = [(size, end) for size in (1, 2, 3) for end in range(size, len(ids)) if ids[end - size : end] == ids[-size:]]
    lookup = PromptLookup(ids, 3)
    assert any(lookup.rates(ids)) == bool(ends)
    if ends:
        assert lookup.drafts(ids, 5) == (ids[max(ends)[1] :] * 5)[:5]


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_cost_counts_the_share_of_the_experts_that_a_row_reads(name):
    model = zoo.build(name)
    cost = StepCost.of(SimpleNamespace(model=model, device=model.device, cache_bytes_per_token=64))
    sizes = {path: weight.nbytes for path, weight in model.named_parameters(remove_duplicate=False)}
    experts = sum(size for path, size in sizes.items() if ".experts." in path)
    dense = sum(size for path, size in sizes.items() if not re.search("embed_tokens|vis|projector", path)) - experts
    assert cost.experts / cost.dense == pytest.approx(experts / dense, rel=0.3)
    assert 0.3 < cost.routed_share < 0.55 or not experts  # Most have two of four.


def test_packed_weights_cost_the_bytes_that_they_hold(tmp_path):
    zoo.build("deepseek_v3").save_pretrained(tmp_path)
    models = [load_model(tmp_path, weights, dtype="float32") for weights in (None, "int4")]
    plain, packed = (
        StepCost.of(SimpleNamespace(model=it, device=it.device, cache_bytes_per_token=64)) for it in models
    )
    assert packed.experts / plain.experts == pytest.approx(5 / 32) and packed.dense < plain.dense
