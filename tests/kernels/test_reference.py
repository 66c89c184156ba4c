"""The twins are every other test's oracle, so they are held to formulas that share no code with them."""

import math
import struct

import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import F32, SIZES, decode_case, ints, latents, poisoned_cache, prefill_case

REQUESTS = [(1, 1), (3, 20), (131, 140)]


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (-1) ** (byte >> 7) * (mantissa / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)


def test_a_token_is_in_flash_mlas_656_byte_format():
    layout, latent, rope = CacheLayout(512, 64, FP8), latents(1, 512), torch.randn(1, 64)
    cache = poisoned_cache(layout, 1)
    reference.write_cache(cache, layout, latent, rope, ints([0]))
    fields = struct.unpack("<512B4f64H", bytes(cache[0].tolist()))
    codes, scales, halves = fields[:512], fields[512:516], fields[516:]
    for scale, group in zip(scales, latent.view(4, 128), strict=True):
        assert math.frexp(scale)[0] == 0.5 and 224 < group.abs().max() / scale <= 448
    grid = [e4m3(byte) for byte in range(255) if byte != 127]
    values = [e4m3(code) * scales[i // 128] for i, code in enumerate(codes)]
    for i, (value, original) in enumerate(zip(values, latent[0].tolist(), strict=True)):
        assert abs(value - original) == min(abs(point * scales[i // 128] - original) for point in grid)
    rope_values = [struct.unpack("<f", struct.pack("<I", half << 16))[0] for half in halves]
    assert rope_values == rope[0].bfloat16().tolist()
    assert reference.read_cache(cache, layout, ints([0]))[0].tolist() == values + rope_values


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
