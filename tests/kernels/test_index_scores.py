import dataclasses

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8
from tests.kernels.cases import BF16, F16, F32, indexer_case, ints

MIXED = [(0, 68), (0, 69), (0, 70), (2, 1), (1, 0), (3, 33)]  # (request, count) of each row


@pytest.mark.parametrize(("heads", "rank"), [(64, 128), (32, 128), (16, 16), (3, 24), (1, 200)])
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(F32, FP8), (BF16, FP8), (F32, F32)])
def test_every_size(backend, device, heads, rank, dtype, cache_dtype):
    indexer_case(heads, rank, MIXED[1:4], dtype, cache_dtype, page_size=64).check(backend, device)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(F32, FP8), (BF16, FP8), (F16, FP8), (F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, F16)],
)
def test_every_dtype_with_misaligned_tensors(backend, device, dtype, cache_dtype):
    indexer_case(16, 16, MIXED, dtype, cache_dtype, margin=3).check(backend, device)


@pytest.mark.parametrize("page_size", [1, 3, 256])
def test_one_row_with_many_keys_at_any_page_size(backend, device, page_size):
    indexer_case(16, 16, [(0, 1100)], page_size=page_size).check(backend, device)


def test_scores_wider_than_the_page_table_reaches(backend, device):
    indexer_case(16, 16, MIXED, spare=600).check(backend, device)


def test_many_rows_in_any_order(backend, device):
    """Two chunks, one over a compressed cache that starts empty, and then rows that come back to earlier requests."""
    rows = [(1, 50 + i) for i in range(35)] + [(0, i // 4) for i in range(9)] + [(2, 120), (1, 5), (2, 9), (0, 10)]
    indexer_case(16, 16, rows, BF16).check(backend, device)


@pytest.mark.parametrize("cache_dtype", [FP8, F32])
def test_a_nan_key_spoils_its_own_scores_only(backend, device, cache_dtype):
    case = indexer_case(16, 16, [(0, 3), (0, 9), (1, 9)], F32, cache_dtype)
    key, slot = torch.full((1, 16), torch.nan), case.keys.page_table[0, :1] * 16 + 5
    reference.write_cache(case.keys.cache, case.keys.layout, key, key[:, :0], slot)
    assert case.run(backend, device).isnan().nonzero().tolist() == [[1, 5]]


def test_no_rows_or_no_keys(backend, device):
    case = indexer_case(16, 16, [(0, 0)])
    assert case.run(backend, device).shape == (1, 0)
    none = {"query": case.query[:0], "weights": case.weights[:0], "requests": ints([]), "counts": ints([])}
    assert dataclasses.replace(case, width=5, **none).run(backend, device).shape == (0, 5)
