"""The twins are every other test's oracle, so they are held to formulas that share no code with them."""

import math
import struct

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout
from tests.kernels.cases import F32, SIZES, decode_case, indexer_case, ints, latents, poisoned_cache, prefill_case

REQUESTS = [(1, 1), (3, 20), (131, 140)]


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (-1) ** (byte >> 7) * (mantissa / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)


GRID = torch.tensor([e4m3(byte) for byte in range(255) if byte != 127], dtype=torch.float64)


def rounding_errors(group, scale):
    return (group.double()[:, None] - GRID * scale).abs().amin(dim=1)


def bf16(halves):
    return [struct.unpack("<f", struct.pack("<I", half << 16))[0] for half in halves]


def dequantized(codes, scales, latent):
    """Each must be the nearest value that its scale allows."""
    values = []
    for some, scale, group in zip(torch.tensor(codes).view(len(scales), -1), scales, latent, strict=True):
        own = [e4m3(code) * scale for code in some.tolist()]
        assert torch.equal((torch.tensor(own).double() - group).abs(), rounding_errors(group, scale))
        values += own
    return values


def test_a_token_is_in_flash_mlas_656_byte_format():
    layout, latent, rope = CacheLayout(512, 64, FP8), latents(1, 512), torch.randn(1, 64)
    cache = poisoned_cache(layout, 1)
    reference.write_cache(cache, layout, latent, rope, ints([0]))
    fields = struct.unpack("<512B4f64H", bytes(cache[0].tolist()))
    values, rope_values = dequantized(fields[:512], fields[512:516], latent.view(4, 128)), bf16(fields[516:])
    assert rope_values == rope[0].bfloat16().tolist()
    assert reference.read_cache(cache, layout, ints([0]))[0].tolist() == values + rope_values  # so exact in bf16


def test_a_scale_is_the_best_with_four_significant_bits():
    layout, latent = CacheLayout(128, 0, FP8), torch.randn(64, 128)
    cache = poisoned_cache(layout, 64)
    reference.write_cache(cache, layout, latent, latent[:, :0], ints(range(64)))
    scales = cache.view(F32)[:, 32].tolist()
    for scale, group in zip(scales, latent, strict=True):
        every = (eighths * 2.0**exponent for eighths in range(8, 16) for exponent in range(-20, 0))
        errors = {s: rounding_errors(group, s).square().sum() for s in every if 224 < group.abs().max() / s <= 448}
        assert len(errors) == 8
        assert errors[scale] <= 1.005 * min(errors.values())  # the twin truncates each error to 1/64
    assert len({math.frexp(scale)[0] for scale in scales}) == 8


def test_a_compact_page_is_in_flash_mlas_584_byte_format():
    layout, latent = CompactLayout(512, 64, 4), latents(1, 512)
    cache = poisoned_cache(layout, 8)
    reference.write_cache(cache, layout, latent, latent[:, :0], ints([6]))
    assert cache.shape == (2, 4 * 584)
    page = bytes(cache[1].tolist())
    fields = struct.unpack_from("<448B64H", page, 2 * 576)
    scales = [2.0 ** (byte - 127) for byte in struct.unpack_from("7B", page, 4 * 576 + 2 * 8)]
    groups = latent[0, :448].view(7, 64)
    assert all(224 < group.abs().max() / scale <= 448 for scale, group in zip(scales, groups, strict=True))
    values, tail = dequantized(fields[:448], scales, groups), bf16(fields[448:])
    assert tail == latent[0, 448:].bfloat16().tolist()
    assert reference.read_cache(cache, layout, ints([6]))[0].tolist() == values + tail


def test_index_scores():
    rows = [(1, 7), (0, 0), (1, 2), (0, 11)]
    case = indexer_case(3, 16, rows, F32, F32, page_size=3, spare=2)
    expected = torch.full((4, 13), -torch.inf)
    for row, (request, count) in enumerate(rows):
        for i in range(count):
            key = case.keys.cache[case.keys.page_table[request, i // 3] * 3 + i % 3]
            expected[row, i] = sum(w * max(q @ key, 0) for w, q in zip(case.weights[row], case.query[row], strict=True))
    torch.testing.assert_close(case.run(reference), expected)


def check_row_by_row(case, place, keys, rope, values):
    """`place(request, position)` indexes keys [N, 1 or H, width], rope [N, width] and values [N, 1 or H, width]."""
    out, lse = case.run(reference)
    tokens = [(r, position) for r, (count, end) in enumerate(REQUESTS) for position in range(end - count, end)]
    for row, (request, own) in enumerate(tokens):
        seen = [place(request, i) for i in range(own + 1) if not case.rows.window or own - i < case.rows.window]
        if case.rows.indices is not None:
            seen = [index for index in case.rows.indices[row].tolist() if index != -1]
        scores = (case.query[row].double() * keys[seen]).sum(2) + rope[seen].double() @ case.query_rope[row].double().T
        weights = (case.scale * scores).exp()
        expected = ((weights / weights.sum(0))[..., None] * values[seen]).sum(0)
        torch.testing.assert_close(out[row], expected.float(), atol=1e-6, rtol=1e-5)
        torch.testing.assert_close(lse[row], weights.sum(0).log().float())


@pytest.mark.parametrize("options", [{}, {"window": 7}, {"top_k": 12}])
def test_decode(options):
    case = decode_case(SIZES["tiny"], REQUESTS, F32, F32, page_size=3, **options)
    table, (latent, rope) = case.keys.page_table.tolist(), case.keys.cache.split([32, 8], dim=1)
    check_row_by_row(case, lambda r, i: table[r][i // 3] * 3 + i % 3, latent[:, None], rope, latent[:, None])


@pytest.mark.parametrize("options", [{}, {"window": 7}, {"top_k": 12}, {"expanded": True}])
def test_prefill(options):
    case = prefill_case(SIZES["tiny"], REQUESTS, F32, **options)
    keys, starts = case.keys, case.keys.starts.tolist()
    values = keys.values if "expanded" in options else keys.keys
    check_row_by_row(case, lambda r, i: starts[r] + i, keys.keys, keys.rope, values)
