import pytest

from tests.kernels.cases import BF16, COMPACT_SIZES, F16, F32, SIZES, prefill_case

TINY = SIZES["tiny"]
MIXED = [(1, 1), (3, 3), (2, 131)]  # (queries, length) of each request
FORMS = {
    "absorbed": {},
    "absorbed-window": {"window": 19},
    "top-k": {"top_k": 45},
    "expanded": {"expanded": True},
    "expanded-window": {"expanded": True, "window": 19},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("form", ["absorbed", "top-k", "expanded"])
def test_every_size(backend, device, size, form):
    requests = [(2, 70)] if SIZES[size].heads > 20 else [(4, 70), (1, 1)]
    size = SIZES[size]
    if form == "expanded":  # its heads are independent, so their number adds only time
        size = size._replace(heads=size.heads % 3 + 2)
    prefill_case(size, requests, **FORMS[form]).check(backend, device)


@pytest.mark.parametrize("form", ["absorbed-window", "top-k"])
def test_a_wide_latent_with_no_rope_key(backend, device, form):
    prefill_case(COMPACT_SIZES["v4-flash"], [(3, 70)], **FORMS[form]).check(backend, device)


@pytest.mark.parametrize("form", ["absorbed", "top-k", "expanded"])
def test_aligned_views_of_one_workspace(backend, device, form):
    """Unlike misaligned ones, a backend may read these where they lie. NaN lies between their rows."""
    prefill_case(SIZES["minicpm"]._replace(heads=2), MIXED, margin=16, **FORMS[form]).check(backend, device)


@pytest.mark.parametrize("size", ["no-rope", "ragged", "trained", "v2-lite"])
@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_fp32_is_true_fp32(backend, device, size, form):
    prefill_case(SIZES[size]._replace(heads=3), [(7, 40)], F32, **FORMS[form]).check(backend, device)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "keys_dtype"), [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F16, BF16)])
def test_every_dtype_with_misaligned_tensors(backend, device, form, dtype, keys_dtype):
    prefill_case(TINY._replace(heads=2), MIXED, dtype, keys_dtype, margin=3, **FORMS[form]).check(backend, device)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("window", [0, 1, 200])
def test_chunks_longer_than_a_tile(backend, device, expanded, window):
    case = prefill_case(TINY._replace(heads=2), [(150, 333), (129, 129)], expanded=expanded, window=window)
    case.check(backend, device)
