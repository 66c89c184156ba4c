"""Every weight format on every backend, against the torch twin, and the twin against the formats' definitions."""

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.weights import CODES, Packed, WeightFormat
from tests.kernels.cases import BF16, F16, F32, linear
from tests.kernels.packed import FORMATS, assert_product, moved, random_packed

EVERY_FORMAT = pytest.mark.parametrize("form", FORMATS, ids=str)


def test_the_twin_reads_codes_as_they_are_published():
    every_byte, ones = torch.arange(256, dtype=torch.uint8)[None], torch.ones(1, 1)

    def values(codes):
        return reference.dequantize(Packed(every_byte, ones, WeightFormat(codes, (1, 512))), F32)[0]

    torch.testing.assert_close(values("e4m3"), every_byte[0].view(torch.float8_e4m3fn).float(), equal_nan=True)
    assert torch.equal(values("int8"), every_byte[0].view(torch.int8).float())
    assert values("uint8b128")[[0, 128, 255]].tolist() == [-128, 0, 127]
    assert values("uint4b8").view(256, 2)[0xF1].tolist() == [-7, 7]
    assert values("e2m1").view(256, 2)[:16, 0].tolist() == [
        0,
        0.5,
        1,
        1.5,
        2,
        3,
        4,
        6,
        0,
        -0.5,
        -1,
        -1.5,
        -2,
        -3,
        -4,
        -6,
    ]


def test_each_part_begins_a_new_block():
    form = WeightFormat("int8", (2, 3), torch.float8_e8m0fnu, parts=2)
    scales = (127 + torch.arange(8, dtype=torch.uint8)).view(4, 2)
    plain = reference.dequantize(Packed(torch.ones(6, 4, dtype=torch.uint8), scales, form), F32)
    assert plain[:, 2:].tolist() == [[1, 2], [1, 2], [4, 8], [16, 32], [16, 32], [64, 128]]


@EVERY_FORMAT
def test_a_format_survives_as_text(form):
    assert WeightFormat.parse(str(form)) == form


@EVERY_FORMAT
def test_dequantize(backend, device, form):
    weight = random_packed(form, 2, 34, 160)
    for dtype in F32, BF16:
        assert torch.equal(backend.dequantize(moved(weight, device), dtype).cpu(), reference.dequantize(weight, dtype))


@EVERY_FORMAT
@pytest.mark.parametrize(("dtype", "rows"), [(F32, 2), (BF16, 1), (BF16, 35), (F16, 5)])
def test_linear(backend, device, form, dtype, rows):
    x, weight, bias = torch.randn(rows, 160).to(dtype), random_packed(form, 134, 160), torch.randn(134).to(dtype)
    assert_product(linear(backend, *(moved(each, device) for each in (x, weight, bias))), x, weight, bias)


@EVERY_FORMAT
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_routed_linear(backend, device, form, dtype):
    x, weight = torch.randn(21, 96).to(dtype), random_packed(form, 4, 36, 96)
    experts = torch.tensor([3, 0] + [2] * 19)
    out = backend.routed_linear(*(moved(each, device) for each in (x, weight, experts)))
    for expert in 0, 2, 3:
        assert_product(out[experts == expert], x[experts == expert], weight.expert(expert))


@pytest.mark.parametrize("form", FORMATS[:5], ids=str)
def test_an_interleaved_weight_is_the_same_weight(backend, device, form):
    x, weight, experts = torch.randn(3, 160).to(BF16), random_packed(form, 2, 38, 160), torch.tensor([1, 0, 1])
    other = weight.in_other_layout()
    assert other.shape == weight.shape and not other.codes.view(torch.uint8).equal(weight.codes)
    assert all(map(torch.equal, other.row_major()[:2], weight[:2]))
    results = [
        (backend.routed_linear(x.to(device), each, experts.to(device)), backend.dequantize(each, F32))
        for each in (moved(weight, device), moved(other, device))
    ]
    assert all(map(torch.equal, *results))


def test_several_formats_on_one_input(backend, device):
    x = torch.randn(3, 64).to(BF16)
    weights = [random_packed(form, 10, 64) for form in FORMATS]
    weights.insert(2, torch.randn(7, 64).to(BF16))
    outs = backend.linears(x.to(device), [moved(each, device) for each in weights], [None] * len(weights))
    for out, weight in zip(outs, weights, strict=True):
        assert_product(out, x, weight)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [2, 20])
def test_an_activation_that_is_not_finite_spoils_its_own_row(backend, device, codes, fault, rows):
    x, weight = torch.randn(rows, 64).to(BF16), random_packed(WeightFormat(codes), 8, 64)
    x[1, 40] = fault
    finite = linear(backend, x.to(device), moved(weight, device), None).isfinite().cpu()
    assert not finite[1].any() and finite[0].all() and finite[2:].all()


def test_scales_of_another_shape_are_refused(backend, device):
    weight = random_packed(WeightFormat("e4m3", (16, 32)), 40, 64)
    with pytest.raises(ValueError, match="scales"):
        linear(
            backend, torch.ones(1, 64, device=device), moved(weight._replace(scales=weight.scales[:2]), device), None
        )


@pytest.mark.parametrize("count", [0, 1, 1000, 70_001])
def test_checksum(backend, device, count):
    words = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32)
    assert backend.checksum(words.to(device)).item() == reference.checksum(words).item()
