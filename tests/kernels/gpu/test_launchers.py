from dataclasses import replace

import pytest
import torch

from mixpass.fp8_weights import dequantize_experts
from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import BF16, F32, SIZES, decode_case, ints, moved, prefill_case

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


@pytest.mark.parametrize(("dtype", "block", "parts"), [(BF16, (128, 128), 2), (BF16, (32, 24), 1), (F32, (16, 32), 2)])
def test_fp8_experts_are_dequantised_as_the_twin_does(backend, device, dtype, block, parts):
    """The last blocks of each part are cut short, and every code occurs."""
    codes = torch.randint(256, (3, 2 * 140, 200), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0
    codes[2, 7, 9] = 127  # NaN
    scales = torch.rand(3, parts * -(280 // parts // -block[0]), -(200 // -block[1])) / 1000
    x, experts, weight = torch.randn(5, 200).to(dtype), torch.tensor([2, 0, 0, 1, 2]), codes.view(FP8)
    exact = torch.einsum(
        "ti,toi->to", x.double(), dequantize_experts(weight, scales, block, parts, dtype).double()[experts]
    )
    out = backend.routed_fp8_linear(*(part.to(device) for part in (x, weight, experts, scales)), block, parts)
    torch.testing.assert_close(out.cpu().double(), exact, atol=1e-5, rtol=torch.finfo(dtype).eps, equal_nan=True)


def test_a_slot_of_minus_one_is_not_written(backend, device):
    layout, tokens = CacheLayout(32, 8, F32), torch.rand(3, 40, device=device) + 1
    memory = torch.zeros(5, 40, device=device)
    backend.write_cache(memory[1:], layout, tokens[:, :32], tokens[:, 32:], ints([-1, 2, -1]).to(device))
    assert torch.equal(memory[3], tokens[1]) and memory.count_nonzero() == 40


def test_the_assembly_that_widens_e4m3_does_so(backend):
    """The interpreter cannot run PTX, so this does, for each code in each byte of a word."""
    from mixpass.kernels.gpu.numerics import FROM_E4M3

    def halves(words):
        return words.int().view(BF16)

    def permute(a, b, selectors):
        picked = [(a | b << 32) >> 8 * (selectors >> 4 * at & 7) & 0xFF for at in range(4)]
        signs = [selectors >> 4 * at & 8 for at in range(4)]
        return sum(((byte >> 7) * 0xFF if signs[at] else byte) << 8 * at for at, byte in enumerate(picked))

    instructions = {
        "mov.b32": lambda a: torch.tensor([a]),
        "prmt.b32": permute,
        "shl.b32": lambda a, b: a << b,
        "and.b32": lambda a, b: a & b,
        "fma.rn.bf16x2": lambda a, b, c: halves(a).view(-1, 2) * halves(b) + halves(c),
    }
    codes = torch.stack([torch.randperm(256) for _ in range(4)], dim=1).to(torch.uint8)
    registers = {"$2": codes.view(torch.int32)[:, 0].long() & 0xFFFFFFFF}
    for line in FROM_E4M3.value.splitlines()[2:-1]:
        name, target, *sources = line.rstrip(";").replace(",", "").split()
        registers[target] = instructions[name](*(registers[s] if s in registers else int(s, 0) for s in sources))
    values, expected = torch.cat([registers["$0"], registers["$1"]], dim=1), codes.view(FP8).to(BF16)
    assert torch.equal(values.view(torch.int16)[~expected.isnan()], expected.view(torch.int16)[~expected.isnan()])
