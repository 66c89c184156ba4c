from dataclasses import replace

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.gpu import settings
from mixpass.kernels.layout import FP8, CacheLayout
from mixpass.kernels.weights import CODES, SCALE_DTYPES, Packed, WeightFormat
from tests.kernels.cases import BF16, F16, F32, SIZES, decode_case, embedded, ints, linear, moved, prefill_case

TINY = SIZES["tiny"]
E8M0 = torch.float8_e8m0fnu
INT4 = WeightFormat("uint4b8", (1, 32), BF16)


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


def test_a_slot_of_minus_one_is_not_written(backend, device):
    layout, tokens = CacheLayout(32, 8, F32), torch.rand(3, 40, device=device) + 1
    memory = torch.zeros(5, 40, device=device)
    backend.write_cache(memory[1:], layout, tokens[:, :32], tokens[:, 32:], ints([-1, 2, -1]).to(device))
    assert torch.equal(memory[3], tokens[1]) and memory.count_nonzero() == 40


def packed(form, *shape):
    """Its scales are raw bits, as a model holds them. No code is NaN, and no weight is above 1."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // form.per_byte), dtype=torch.uint8)
    if form.codes == "e4m3":
        codes[codes & 127 == 127] = 0
    peak = torch.tensor(CODES[form.codes].values).nan_to_num().abs().max()
    scales = (torch.rand(*shape[:-2], *form.scale_shape(*shape[-2:])) + 0.1) / (2 * peak)
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[form.scale_dtype.itemsize]
    return Packed(codes, scales.to(form.scale_dtype).view(raw), form)


def on(device, weight):
    return Packed(weight.codes.to(device), weight.scales.to(device), weight.format)


def assert_product(out, x, weight, experts=None, bias=0):
    """Within one rounding of the exact product with the twin's weights."""
    plain = reference.dequantize(weight, x.dtype).double()
    exact = x.double() @ plain.mT + bias
    exact = exact if experts is None else exact[experts, torch.arange(len(x))]
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.cpu().double(), exact, atol=3e-5, rtol=torch.finfo(x.dtype).eps, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(("scale_dtype", "dtype"), [*zip(SCALE_DTYPES, (F32, BF16, F16, BF16), strict=True)])
def test_every_code_meets_extreme_scales(backend, device, codes, scale_dtype, dtype):
    """Zero, subnormal and NaN scales, and products that overflow."""
    limits = torch.finfo(scale_dtype)
    scales = torch.tensor([0, limits.tiny / 4, limits.tiny, 0.3, -1.7, limits.max, torch.inf, torch.nan])
    every = torch.arange(256, dtype=torch.uint8).repeat(len(scales), 1)
    weight = Packed(every, scales[:, None].to(scale_dtype), WeightFormat(codes, (1, 1000), scale_dtype))
    out, expected = backend.dequantize(on(device, weight), dtype), reference.dequantize(weight, dtype)
    torch.testing.assert_close(out.cpu(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("form", "dtype", "rows", "outputs", "inputs"),
    [
        (INT4, BF16, 1, 70, 800),  # three splits, of seven turns
        (INT4, BF16, 130, 140, 288),  # the large tile, split
        (WeightFormat("e2m1", (1, 32), E8M0), BF16, 20, 70, 160),
        (WeightFormat("e4m3", (128, 128), F32, parts=2), F16, 40, 2 * 70, 192),
        (WeightFormat("uint8b128", (1, 96), F16), F16, 3, 5, 320),  # blocks that straddle the turns
        (WeightFormat("int8", (1000, 1000)), BF16, 3, 5, 37),
        (WeightFormat("uint4b8", (3, 7)), F32, 290, 70, 30),  # a byte in two blocks, and two bands of tiles
    ],
    ids=str,
)
def test_packed_tiles_and_splits(backend, device, form, dtype, rows, outputs, inputs):
    x, weight, bias = torch.randn(rows, inputs).to(dtype), packed(form, outputs, inputs), torch.randn(outputs).to(dtype)
    out = linear(backend, moved(embedded(x), device), on(device, weight), bias.to(device))
    assert_product(out, x, weight, bias=bias)


@pytest.mark.parametrize(("rows", "launches"), [(3, 3), (33, 4)])
def test_weights_with_one_input_share_launches(backend, device, monkeypatch, rows, launches):
    """With few rows the packed ones take a matmul and a sum of its splits, and the plain ones a matmul."""
    from mixpass.kernels.gpu import linear as gpu_linear
    from mixpass.kernels.gpu.launch import launch

    x, bias, forms = (
        torch.randn(rows, 512).to(BF16),
        torch.randn(70).to(BF16),
        [WeightFormat("int8", (1, 64)), *[INT4] * 3],
    )
    weights = [packed(form, outputs, 512) for form, outputs in zip(forms, (20, 5, 70, 70), strict=True)]
    held = [on(device, each) for each in weights]
    held[1::2] = (reference.dequantize(each, BF16).to(device) for each in weights[1::2])
    biases, grids = [None, None, bias, bias], []
    monkeypatch.setattr(gpu_linear, "launch", lambda *given: grids.append(given[1]) or launch(*given))
    outs = backend.linears(x.to(device), held, [None if each is None else each.to(device) for each in biases])
    assert sum(grid[0] > 0 for grid in grids) == launches
    for out, weight, added in zip(outs, weights, biases, strict=True):
        assert out.is_contiguous()
        assert_product(out, x, weight, bias=0 if added is None else added)


@pytest.mark.parametrize(("rows", "inputs"), [(7, 64), (7, 512), (200, 64)], ids=["few", "split", "many"])
def test_an_expert_that_does_not_exist_gives_nan(backend, device, rows, inputs):
    x, weight = torch.randn(rows, inputs).to(BF16), packed(INT4, 3, 20, inputs)
    experts = torch.tensor([0, 3, -1, 0] + [2] * (rows - 4))
    exists = (experts >= 0) & (experts < 3)
    for held in on(device, weight), reference.dequantize(weight, BF16).to(device):
        out = backend.routed_linear(x.to(device), held, experts.to(device)).cpu()
        assert out[~exists].isnan().all()
        assert_product(out[exists], x[exists], weight, experts[exists])


def test_the_padding_of_a_tile_does_not_overflow(backend, device):
    """It has code 0, which stands for -128, and fp16 cannot hold that times this scale."""
    form = WeightFormat("uint8b128", (1, 128))
    weight = Packed(torch.full((1, 32), 129, dtype=torch.uint8), torch.tensor([[1000.0]]), form)
    assert linear(backend, torch.ones(1, 32, dtype=F16, device=device), on(device, weight), None).item() == 32000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp8_experts_with_a_nan_code(backend, device):
    weight = packed(WeightFormat("e4m3", (28, 20), parts=2), 3, 2 * 30, 50)
    weight.codes[2, 7, 9] = 127  # NaN
    x, experts = torch.randn(5, 50).to(BF16), torch.tensor([2, 0, 0, 1, 2])
    assert_product(backend.routed_linear(x.to(device), on(device, weight), experts.to(device)), x, weight, experts)


def test_a_weights_first_launch_compiles_for_every_batch(backend, device, monkeypatch):
    launched = []
    monkeypatch.setattr("mixpass.kernels.gpu.linear.compiled", set())
    monkeypatch.setattr("mixpass.kernels.gpu.linear.launch", lambda _, grid, tile, *__: launched.append((tile, grid)))
    weight = on(device, packed(INT4, 64, 1024))
    linear(backend, torch.empty(10**5, 1024, dtype=BF16, device=device), weight, None)
    first = {tile for tile, _ in launched}
    launched.clear()
    for rows in 1, 100:
        linear(backend, torch.empty(rows, 1024, dtype=BF16, device=device), weight, None)
    assert {tile for tile, _ in launched} == first and settings.SUM_PARTS in first and len(first) == 3
    assert all(grid[0] for _, grid in launched)


def test_operands_that_do_not_fit_a_packed_weight_are_refused(backend, device):
    x, weight = torch.ones(2, 64, device=device), on(device, packed(INT4, 3, 8, 64))
    one = weight.expert(0)
    for words, call in [
        ("needs bytes and scales", lambda: linear(backend, x, one._replace(scales=one.scales[:, :1]), None)),
        ("call for", lambda: linear(backend, x[:, :32], one, None)),
        ("call for", lambda: backend.routed_linear(x, weight, torch.tensor([0], device=device))),
        ("bias", lambda: linear(backend, x, one, x[0])),
        ("rank", lambda: linear(backend, x, weight, None)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("count", [0, 1, 2 * settings.CHECKSUM.columns + 5])
def test_checksums_programs_add_up_to_the_twins(backend, device, count):
    words = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32)
    assert torch.equal(backend.checksum(words.to(device)).cpu(), reference.checksum(words))
