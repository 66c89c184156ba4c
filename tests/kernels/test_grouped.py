"""Several latents a token, ordinary attention as a case of them, and soft-capped scores."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels import cases
from tests.kernels.cases import BF16, F32, GROUPED_SIZES, SIZES, decode_case, ints, prefill_case

REQUESTS = [(1, 1), (3, 80)]  # (queries, length) of each


@pytest.mark.parametrize(
    ("size", "dtype", "sparsity"),
    [
        ("granite", BF16, {}),
        ("granite", F32, {"top_k": 20}),
        ("multi-head", BF16, {"window": 19}),
        ("multi-query", F32, {}),
        ("two-latents", BF16, {"top_k": 20}),
    ],
)
def test_each_head_reads_its_own_latent(backend, device, size, dtype, sparsity):
    size = GROUPED_SIZES[size]
    paged = decode_case(size, REQUESTS, dtype, FP8 if dtype == BF16 else F32, **sparsity)
    for case in paged, prefill_case(size, REQUESTS, dtype, **sparsity):
        own_lists = "top_k" in sparsity and size.ordinary
        (cases.with_a_list_for_each_latent(case, size.latents) if own_lists else case).check(backend, device)


def test_a_long_request_is_split_for_each_latent(backend, device):
    decode_case(GROUPED_SIZES["granite"], [(1, 400)]).check(backend, device)


@pytest.mark.parametrize("softcap", [0.7, 5000.0])
def test_soft_capped_scores(backend, device, softcap):
    """Under a large cap, a careless tanh loses the scores' digits."""
    expanded = prefill_case(SIZES["tiny"]._replace(heads=2), REQUESTS, F32, expanded=True)
    for case in decode_case(GROUPED_SIZES["granite"], REQUESTS, F32, F32), expanded:
        dataclasses.replace(case, softcap=softcap).check(backend, device)


@pytest.mark.parametrize("dtype", [FP8, F32])
def test_a_slot_holds_all_of_its_latents(backend, device, dtype):
    layout, slots = CacheLayout(20, 24, dtype, latents=3), ints([4, 0, 2])
    tokens = torch.randn(9, 44).split([20, 24], dim=1)
    cache, expected = cases.poisoned_cache(layout, 5).to(device), cases.poisoned_cache(layout, 5)
    backend.write_cache(cache, layout, *(part.to(device) for part in (*tokens, slots)))
    rows = ints([12, 13, 14, 0, 1, 2, 6, 7, 8])
    reference.write_cache(expected, single := CacheLayout(20, 24, dtype), *tokens, rows)
    assert torch.equal(cache.cpu().view(torch.uint8), expected.view(torch.uint8))
    held = backend.read_cache(cache, layout, slots.to(device))
    assert torch.equal(held.cpu(), reference.read_cache(expected, single, rows))


def test_the_reference_is_torchs_grouped_query_attention():
    case = prefill_case(GROUPED_SIZES["granite"], [(9, 9)], F32)
    held = slice(int(case.keys.starts[0]), int(case.keys.starts[0]) + 9)
    operands = (x.transpose(0, 1) for x in (case.query_rope, case.keys.rope[held], case.keys.keys[held]))
    expected = F.scaled_dot_product_attention(*operands, is_causal=True, scale=case.scale, enable_gqa=True)
    torch.testing.assert_close(case.run(reference)[0], expected.transpose(0, 1))
