import dataclasses

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8
from tests.kernels.cases import BF16, COMPACT_SIZES, F16, F32, SIZES, decode_case, ints

TINY = SIZES["tiny"]
MIXED = [(1, 1), (3, 70), (2, 2)]  # (queries, length) of each request
SPARSITIES = {"dense": {}, "window": {"window": 19}, "top-k": {"top_k": 45}}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("top_k", [0, 40])
def test_every_size_on_the_fp8_cache(backend, device, size, top_k):
    decode_case(SIZES[size], [(1, 75), (2, 17)], page_size=64, top_k=top_k).check(backend, device)


@pytest.mark.parametrize("size", COMPACT_SIZES)
@pytest.mark.parametrize("sparsity", [{"window": 128}, {"top_k": 40}], ids=["window", "top-k"])
def test_every_size_on_the_compact_cache(backend, device, size, sparsity):
    decode_case(COMPACT_SIZES[size], [(1, 150), (2, 17)], page_size=64, **sparsity).check(backend, device)


@pytest.mark.parametrize("sparsity", SPARSITIES)
@pytest.mark.parametrize(("dtype", "page_size", "stored_page"), [(BF16, 2, 1), (F16, 16, 3), (F32, 5, 64)])
def test_the_compact_cache_has_a_page_size_of_its_own(backend, device, sparsity, dtype, page_size, stored_page):
    options = {"page_size": page_size, "stored_page": stored_page, "margin": 3, **SPARSITIES[sparsity]}
    decode_case(COMPACT_SIZES["tiny"], MIXED, dtype, **options).check(backend, device)


def test_a_long_list_on_the_compact_cache(backend, device):
    decode_case(COMPACT_SIZES["v4-flash"]._replace(heads=2), [(1, 1100)], top_k=1024).check(backend, device)


@pytest.mark.parametrize("size", ["tiny", "no-rope", "ragged", "trained", "v2-lite"])
def test_fp32_is_true_fp32(backend, device, size):
    decode_case(SIZES[size], [(1, 50), (2, 17)], F32, F32).check(backend, device)


@pytest.mark.parametrize("sparsity", SPARSITIES)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, FP8), (F16, FP8), (F32, FP8), (F32, F32), (BF16, BF16), (F16, F16), (F32, BF16)]
)
def test_every_dtype_with_misaligned_queries(backend, device, sparsity, dtype, cache_dtype):
    decode_case(TINY, MIXED, dtype, cache_dtype, margin=3, **SPARSITIES[sparsity]).check(backend, device)


@pytest.mark.parametrize("page_size", [1, 3, 48, 64, 256])
@pytest.mark.parametrize("window", [0, 1, 37])
def test_any_page_size(backend, device, page_size, window):
    decode_case(TINY, [(1, 64), (2, 121)], page_size=page_size, window=window).check(backend, device)


@pytest.mark.parametrize("sparsity", [{}, {"window": 400}, {"top_k": 300}])
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, FP8), (F32, F32)])
def test_a_long_request_beside_a_short_one(backend, device, sparsity, dtype, cache_dtype):
    """The keys are split among programs or threads, and some get none."""
    decode_case(TINY, [(2, 641), (1, 3)], dtype, cache_dtype, **sparsity).check(backend, device)


@pytest.mark.parametrize("window", [0, 5])
def test_many_tokens_in_a_request(backend, device, window):
    decode_case(SIZES["trained"], [(19, 40), (1, 9)], window=window).check(backend, device)


def test_more_splits_than_a_merge_takes_at_once(backend, device):
    decode_case(SIZES["v2-lite"]._replace(heads=2), [(1, 700)]).check(backend, device)


def test_host_bounds_may_be_loose(backend, device):
    case = decode_case(TINY, MIXED[:2])
    rows = dataclasses.replace(case.rows, max_queries=7, max_length=400)
    dataclasses.replace(case, rows=rows).check(backend, device)


def test_scores_too_large_for_a_plain_exponential(backend, device):
    case = decode_case(TINY, [(1, 600)], F32, F32)
    case.query.abs_()
    case.keys.cache[:, :32] -= 2
    out, lse = case.run(backend, device)
    assert (lse < -100).all()
    torch.testing.assert_close((out, lse), case.run(reference), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "cache_dtype", "length"), [(TINY, FP8, 20), (TINY, F32, 600), (COMPACT_SIZES["tiny"], FP8, 20)]
)
def test_a_nan_key_spoils_its_own_request_only(backend, device, size, cache_dtype, length):
    case = decode_case(size, [(1, length), (1, 20)], F32, cache_dtype)
    token, slot = torch.zeros(1, 32 + size.rope), ints([int(case.keys.page_table[0, 0]) * 16])
    token[0, 5] = torch.nan
    reference.write_cache(case.keys.cache, case.keys.layout, token[:, :32], token[:, 32:], slot)
    out, _ = case.run(backend, device)
    assert out[0].isnan().any(dim=1).all() and out[1].isfinite().all()
