"""Every build that this CPU can run, at one thread and at several, on sizes that straddle the tiles."""

import platform
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.cpu import backend, build
from mixpass.kernels.interface import PagedKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout
from mixpass.kernels.weights import CODES, SCALE_DTYPES, WeightFormat
from tests.kernels.cases import BF16, F16, F32, SIZES, Size, decode_case, embedded, ints, linear, prefill_case
from tests.kernels.packed import random_packed

RUNNABLE = {
    "avx512_bf16": ["avx512_bf16", "avx2", "portable"],
    "avx512_vnni": ["avx512_vnni", "avx2", "portable"],
    "avx512": ["avx512", "avx2", "portable"],
    "avx2": ["avx2", "portable"],
    # "wide" has AVX-512's vectors, tiles and bf16 pairs, on any CPU. ATEN_CPU_CAPABILITY=default picks this line.
    "portable": ["portable", "wide"],
}[build.native_instruction_set()]
INTEGER_CODES = ["uint4b8", "e2m1", "uint8b128", "int8"]


@pytest.fixture(params=RUNNABLE)
def instruction_set(request, monkeypatch):
    monkeypatch.setitem(
        build.INSTRUCTION_SETS, "wide", ("-DVECTOR_LANES=16", "-DPAIRED_MATMULS", "-DINTEGER_MATMULS", "-O1")
    )
    monkeypatch.setattr(backend, "load", lambda: build.load(request.param))
    monkeypatch.setattr(backend, "FAST_BF16_MATMUL", False)
    return request.param


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    """Only the kernels get the threads: the twins' many small ops would spend their time waking them."""

    def threaded(kernel):
        def call(*arguments):
            before = torch.get_num_threads()
            torch.set_num_threads(request.param)
            try:
                return kernel(*arguments)
            finally:
                torch.set_num_threads(before)

        return call

    for name in set(build.Ops._fields) & set(vars(backend)):
        monkeypatch.setattr(backend, name, threaded(getattr(backend, name)))


def whole_numbers(*shape, dtype):
    """Their sums of products are exact in fp32, so every order of summing rounds to the same result."""
    return embedded(torch.randint(-8, 9, shape).to(dtype))


def check_product(kernel, *arguments):
    exact = getattr(reference, kernel)(
        *(t.float() if t is not None and t.is_floating_point() else t for t in arguments)
    )
    out = linear(backend, *arguments) if kernel == "linear" else getattr(backend, kernel)(*arguments)
    assert torch.equal(out, exact.to(arguments[0].dtype))


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_products_are_exact(dtype):
    rng = random.Random(str(dtype))
    for rows in [0, 1, 2, 3, 5, 9, 12, 13, 16, 27, 29, 50, 70, 135]:
        shallow = rng.choice([0, 1, 7, 32, 100]), rng.choice([1, 96, 107, 530])
        deep = rng.choice([512, 1031, 1400]), rng.choice([5, 23, 101])
        for inputs, outputs in shallow, deep, (24, 528):
            count = rng.choice([1, 2])
            x = whole_numbers(rows, count, inputs, dtype=dtype)
            plain = whole_numbers(count, outputs, inputs, dtype=dtype)
            for weight in plain, embedded(plain.mT).mT:
                check_product("linear", x[:, 0], weight[0], whole_numbers(outputs, dtype=dtype))
                check_product("head_linear", x, weight)
                check_product("head_linear", x[:, :1].expand_as(x), weight)
                check_product("routed_linear", x[:, 0], weight, torch.randint(count, (rows,)))


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("codes", CODES)
def test_packed_products_are_exact(codes):
    """With 127 in each group, activations are bytes already. Small scales that are powers of two keep sums exact."""
    rng = random.Random(codes)
    for rows in [0, 1, 2, 3, 4, 5, 7, 10, 11, 13, 29, 50, 135]:
        for inputs in rng.choice([0, 2, 32, 70, 96]), rng.choice([256, 544, 1056]):
            block = rng.choice([(1, 32), (1, 32), (1, 128), (1, 5000), (16, 64), (5, 20)])
            form = WeightFormat(codes, block, rng.choice(SCALE_DTYPES), rng.choice([1, 2]))
            weight = random_packed(form, 2, rng.choice([2, 16, 70, 166]), inputs)
            weight.scales.copy_(torch.randint(-1, 1, weight.scales.shape).exp2())
            if codes == "e4m3":
                weight.codes.copy_(torch.randint(-8, 9, weight.shape).to(FP8).view(torch.uint8))
            dtype = rng.choice([F32, BF16, BF16, F16])
            x = whole_numbers(rows, inputs, dtype=dtype)
            x[:, rng.randrange(32) :: 32] = -127
            plain, experts = reference.dequantize(weight, F32), torch.randint(2, (rows,))
            if weight.can_interleave and rng.random() < 0.7:
                weight = weight.in_other_layout()
            assert torch.equal(backend.dequantize(weight, F32), plain)
            assert torch.equal(linear(backend, x, weight.expert(1), None), (x.float() @ plain[1].T).to(dtype))
            exact = reference.routed_linear(x.float(), plain, experts).to(dtype)
            assert torch.equal(backend.routed_linear(x, weight, experts), exact)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("codes", INTEGER_CODES)
@pytest.mark.parametrize("rows", [2, 20])
def test_the_largest_integer_sums_do_not_overflow(codes, rows):
    weight = random_packed(WeightFormat(codes), 16, 64)
    weight.codes.copy_(17 * torch.arange(16)[:, None]), weight.scales.fill_(1)
    x = torch.tensor([127, -127], dtype=BF16).repeat(rows // 2)[:, None].expand(-1, 64).contiguous()
    assert torch.equal(linear(backend, x, weight, None), reference.linear(x.float(), weight, None).to(BF16))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("codes", ["uint4b8", "uint8b128"])
@pytest.mark.parametrize("rows", [1, 7, 20])
@pytest.mark.parametrize("outliers", [[1e3], [1e5], [3e4, -1e4, 700], [1e3, -700] * 6])
def test_large_activations_do_not_wipe_out_their_groups(codes, rows, outliers):
    """Their weights are zero, so the result is all in the rest of the group."""
    x, weight = torch.randn(rows, 608), random_packed(WeightFormat(codes), 40, 608)
    x.view(rows, -1, 32)[..., : len(outliers)] = torch.tensor(outliers)
    zero = 0x88 if weight.format.per_byte == 2 else 0x80
    weight.codes.view(40, 19, -1)[..., : 12 // weight.format.per_byte] = zero
    out, exact = linear(backend, x.to(BF16), weight, None), reference.linear(x.to(BF16).float(), weight, None)
    assert (out - exact).norm() < 0.03 * exact.norm()


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("codes", INTEGER_CODES)
def test_an_integer_matmul_gives_a_row_the_same_bits_in_any_batch(instruction_set, codes):
    if instruction_set == "portable":
        pytest.skip("this build has no integer matmuls")
    x, weight = (torch.randn(140, 1120) ** 7).to(F16), random_packed(WeightFormat(codes), 150, 1120)
    together = linear(backend, x, weight.in_other_layout(), None)
    for rows in 1, 3, 8, 9:
        assert torch.equal(linear(backend, x[-rows:], weight, None), together[-rows:])


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_weight_in_half_precision_is_upcast_as_it_is_read(dtype):
    for rows in 1, 5, 40:
        x, weight = whole_numbers(rows, 100, dtype=F32) * 1025, whole_numbers(70, 100, dtype=dtype)
        assert torch.equal(linear(backend, x, weight, None), x @ weight.float().T)


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("codes", ["uint4b8", "uint8b128"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_quantize(codes, dtype):
    weight, form = torch.randn(70, 608).to(dtype), WeightFormat(codes, scale_dtype=dtype)
    weight[0, :32], weight[1, 5], weight[2, 40], weight[3] = 0, torch.nan, -torch.inf, weight[3] * 2.0**-40
    ours, twin = (reference.dequantize(kernels.quantize(weight, form), F32) for kernels in (backend, reference))
    assert torch.equal(ours.isnan(), twin.isnan()) and ours.isnan().sum() == 64 and not ours[0, :32].any()
    assert ours[3:].isclose(twin[3:], rtol=1e-5, atol=0).float().mean() > 0.97  # 8-bit scales often all but tie
    groups, top = weight[3:].float().unflatten(1, (-1, 32)), 2 ** CODES[codes].bits // 2 - 1
    steps = groups.abs().amax(2, keepdim=True) / top
    plainly = ((groups / steps).round() * steps - groups).flatten(1).norm(dim=1)
    assert ((ours[3:] - weight[3:].float()).norm(dim=1) / plainly).mean() < (0.9 if top == 7 else 1)


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("amx", [False, True])
def test_several_linears_on_one_input(monkeypatch, amx):
    monkeypatch.setattr(backend, "FAST_BF16_MATMUL", amx)
    for rows, inputs, dtype in (1, 66, BF16), (20, 66, F32), (135, 66, BF16), (135, 64, BF16):
        x = whole_numbers(rows, inputs, dtype=dtype)
        weights = [whole_numbers(outputs, inputs, dtype=dtype) for outputs in (107, 0, 5, 200)]
        biases = [None, None, whole_numbers(5, dtype=dtype), whole_numbers(200, dtype=dtype)]
        for result, weight, bias in zip(backend.linears(x, weights, biases), weights, biases, strict=True):
            assert torch.equal(result, (x.float() @ weight.float().T + (0 if bias is None else bias)).to(dtype))


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("seed", range(8))
def test_attention_on_random_shapes(seed):
    rng = random.Random(seed)
    heads = rng.choice([1, 4, 9, 13, 16, 20, 70])
    size = Size(
        heads, rng.choice([32, 56, 131, 256]), rng.choice([0, 8, 30]), rng.choice([16, 33]), rng.choice([20, 65])
    )
    requests = [(queries, queries + rng.choice([0, 71, 300])) for queries in rng.choices([1, 2, 5, 30], k=3)]
    sparsity = rng.choice([{}, {"window": rng.choice([1, 50, 150])}, {"top_k": rng.choice([9, 200])}])
    dtype = rng.choice([F32, BF16, F16])
    decode_case(size, requests, dtype, rng.choice([FP8, dtype]), rng.choice([1, 16]), **sparsity).check(backend, "cpu")
    prefill_case(size, requests, dtype, **sparsity).check(backend, "cpu")
    long_chunk = prefill_case(size, [(230, 250)], dtype, expanded=True, window=sparsity.get("window", 0))
    long_chunk.check(backend, "cpu")


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("options", [{}, {"window": 700}, {"top_k": 600}])
def test_one_request_split_over_its_keys(options):
    decode_case(SIZES["v2-lite"], [(2, 1000)], F32, F32, **options).check(backend, "cpu")
    decode_case(SIZES["minicpm"], [(1, 1000)], F32, F32, **options).check(backend, "cpu")
    prefill_case(SIZES["tiny"], [(40, 2000)], F32, **options).check(backend, "cpu")


@pytest.mark.usefixtures("threads")
def test_a_split_keeps_a_nan_and_a_threads_error():
    case = decode_case(SIZES["v2-lite"], [(1, 1000)], F32, F32)
    case.keys.cache[case.keys.page_table[0, 50] * 16, -1] = torch.nan
    assert all(result.isnan().all() for result in case.run(backend))
    case.keys.page_table[0, 50] = -1
    with pytest.raises(IndexError, match="slot -16"):
        case.run(backend)


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def stored(kernels, layout, latent):
    cache = layout.allocate(len(latent), "cpu").fill_(7)
    kernels.write_cache(cache, layout, latent, latent[:, : layout.rope], ints(range(len(latent))))
    return cache


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_conversions_of_every_16_bit_value_and_tie(dtype):
    values = torch.arange(1 << 16).short().view(dtype)
    assert_same_values(stored(backend, CacheLayout(256, 0, F32), values.view(-1, 256)).flatten(), values.float())
    ties = (values[:-1].double() / 2 + values[1:].double() / 2).float()
    overflowing = torch.tensor([65519, 65520, 1e10, 3.4e38])
    near = torch.cat([values.float(), ties, ties * (1 + 2**-23), ties * (1 - 2**-23), overflowing])[None]
    assert_same_values(stored(backend, CacheLayout(near.shape[1], 0, dtype), near), near.to(dtype))


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("rank", [3, 128, 200])
def test_fp8_rows_at_every_magnitude_and_every_code(rank):
    layout = CacheLayout(rank, 3, FP8)
    latent = (torch.rand(270, rank) - 0.5) ** 5 * 32 * torch.arange(-142, 128).exp2()[:, None]
    cache = stored(backend, layout, latent)
    assert torch.equal(cache, stored(reference, layout, latent))
    cache[:, :rank] = torch.arange(len(cache) * rank).view(-1, rank).byte()
    slots = ints(range(len(cache)))
    assert_same_values(backend.read_cache(cache, layout, slots), reference.read_cache(cache, layout, slots))


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize("layout", [CompactLayout(512, 64, 64), CompactLayout(32, 8, 1), CompactLayout(150, 3, 7)])
def test_compact_rows_at_every_magnitude_and_every_byte(layout):
    latent = (torch.rand(270, layout.rank) - 0.5) ** 5 * 32 * torch.arange(-142, 128).exp2()[:, None]
    cache = stored(backend, layout, latent)
    assert torch.equal(cache, stored(reference, layout, latent))
    cache.random_(256)
    slots = ints(range(len(latent)))
    assert_same_values(backend.read_cache(cache, layout, slots), reference.read_cache(cache, layout, slots))


def index_arguments(heads, rank, dtype, make):
    """Two requests on shuffled pages. Their rows interleave, fill more than a block and end anywhere in a tile."""
    layout, requests = CacheLayout(rank, 0, dtype), ints([1, 0, 1] + [0] * 66)
    keys = PagedKeys(stored(reference, layout, make(1600, rank)), layout, torch.randperm(320).int().view(2, -1), 5)
    counts = ints([800, 0, 384, *torch.randint(801, (66,))])
    return make(69, heads, rank), make(69, heads), keys, requests, counts, 1200


@pytest.mark.usefixtures("instruction_set", "threads")
@pytest.mark.parametrize(("heads", "rank"), [(3, 130), (16, 16), (70, 7)])
def test_index_scores_are_exact(heads, rank):
    arguments = index_arguments(heads, rank, BF16, lambda *shape: whole_numbers(*shape, dtype=F32))
    assert torch.equal(backend.index_scores(*arguments), reference.index_scores(*arguments))


@pytest.mark.usefixtures("threads")
def test_an_index_score_does_not_depend_on_the_batch():
    query, weights, keys, requests, counts, width = index_arguments(16, 16, FP8, torch.randn)
    together = backend.index_scores(query, weights, keys, requests, counts, width)
    for row in torch.arange(len(query))[:, None]:
        alone = backend.index_scores(query[row], weights[row], keys, requests[row], counts[row], width)
        assert torch.equal(alone, together[row])


def test_calls_from_several_python_threads():
    case = decode_case(SIZES["trained"], [(1, 300), (2, 100)])
    cases = [replace(case, query=torch.randn_like(case.query)) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda each: each.run(backend), cases))
    torch.testing.assert_close(together, [each.run(backend) for each in cases])


def test_large_bf16_linears_go_to_torch_where_it_is_fast(monkeypatch):
    ops, seen = build.load(), []
    spy = ops._replace(linears=lambda x, *rest: seen.append((len(x), x.dtype)) or ops.linears(x, *rest))
    monkeypatch.setattr(backend, "load", lambda: spy)
    monkeypatch.setattr(backend, "FAST_BF16_MATMUL", True)
    for rows, inputs, dtype in (31, 32, BF16), (32, 32, BF16), (32, 32, F32), (40, 3, BF16):
        check_product("linear", whole_numbers(rows, inputs, dtype=dtype), whole_numbers(5, inputs, dtype=dtype), None)
    assert seen == [(31, BF16), (32, F32), (40, BF16)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_avx512_compiles():
    """On any x86 CPU."""
    flags = *build.FLAGS, *build.INSTRUCTION_SETS["avx512_bf16"]
    for source, instruction in ("tiles.cpp", "vdpbf16ps"), ("integer_tiles.cpp", "vpdpbusd"):
        command = ["c++", "-std=c++17", *flags, "-O1", "-S", "-o", "-", build.SOURCES / source]
        assert instruction in subprocess.run(command, check=True, capture_output=True, text=True).stdout
