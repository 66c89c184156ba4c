from dataclasses import replace

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import F32, SIZES, decode_case, ints, moved, prefill_case

TINY = SIZES["tiny"]


def test_slots_past_two_gigabytes(backend, device):
    """The cache is never initialised, so a CPU commits only the last page."""
    small = decode_case(SIZES["v2-lite"], [(1, 10)])
    layout, page = small.keys.layout, 2**31 // (656 * 16) + 1
    tokens = reference.read_cache(small.keys.cache, layout, small.keys.page_table[0, 0] * 16 + ints(range(10)))
    cache, slots = layout.allocate((page + 1) * 16, device), moved(page * 16 + ints(range(10)), device)
    backend.write_cache(cache, layout, *tokens.to(device).split([512, 64], dim=1), slots)
    assert torch.equal(reference.read_cache(cache, layout, slots).cpu(), tokens)
    assert torch.equal(backend.read_cache(cache, layout, slots).cpu(), tokens)
    large = replace(small, keys=replace(small.keys, cache=cache, page_table=ints([[page]])))
    torch.testing.assert_close(large.run(backend, device), small.run(backend, device), atol=0, rtol=0)


def test_a_step_with_no_rows(backend, device):
    for case in decode_case(TINY, [(1, 5)]), prefill_case(TINY, [(1, 5)]):
        rows = replace(case.rows, query_starts=ints([0]), lengths=ints([]), max_queries=0, max_length=0)
        out, lse = replace(case, query=case.query[:0], query_rope=case.query_rope[:0], rows=rows).run(backend, device)
        assert (out.shape, lse.shape) == ((0, 4, 32), (0, 4))


def test_a_cache_of_another_layout_is_refused(backend, device):
    cache = CacheLayout(32, 8, F32).allocate(4, device)
    with pytest.raises(ValueError, match="is not a cache of"):
        backend.read_cache(cache, CacheLayout(32, 8, FP8), ints([0]).to(device))


def test_a_query_of_another_width_is_refused(backend, device):
    for case in decode_case(TINY, [(1, 5)]), prefill_case(TINY, [(1, 5)]):
        with pytest.raises(ValueError, match=r"shape \[1, 4, 7\].* call for \[1, 4, 8\]"):
            replace(case, query_rope=case.query_rope[..., :7]).run(backend, device)


def test_top_k_in_the_expanded_form_is_refused(backend, device):
    with pytest.raises(ValueError, match="absorbed form"):
        prefill_case(TINY, [(1, 5)], expanded=True, top_k=4).run(backend, device)


def test_an_expert_that_does_not_exist_gives_nan(backend, device):
    x, weight = torch.ones(4, 8, device=device), torch.ones(2, 3, 8, device=device)
    out = backend.routed_linear(x, weight, torch.tensor([1, 2, -1, 0], device=device))
    assert out[[1, 2]].isnan().all() and (out[[0, 3]] == 8).all()
