import psutil
import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout
from tests.kernels.cases import BF16, F16, F32, embedded, ints, latents, moved, poisoned_cache

WIDTHS = [(512, 64), (256, 128), (200, 24), (56, 0), (32, 8), (131, 3)]
COMPACT = [(512, 64, 64), (512, 64, 1), (32, 8, 3), (171, 22, 5), (640, 32, 2)]  # rank, tail, page size


def written(backend, device, layout, latent, rope, slots):
    cache = poisoned_cache(layout, 2 * len(slots) + 1).to(device)
    backend.write_cache(cache, layout, *(moved(tensor, device) for tensor in (latent, rope, slots)))
    return cache


def check_write(backend, device, layout, latent, rope):
    """Every byte of the cache is the twin's, padding and other slots included."""
    slots = ints(torch.randperm(2 * len(latent))[: len(latent)])
    cache = written(backend, device, layout, latent, rope, slots).cpu()
    assert torch.equal(
        cache.view(torch.uint8), written(reference, "cpu", layout, latent, rope, slots).view(torch.uint8)
    )


def check_read(backend, device, layout, latent):
    slots = ints(torch.randperm(2 * len(latent))[: len(latent)])
    cache = written(reference, "cpu", layout, latent, torch.randn(len(latent), layout.rope), slots)
    slots = torch.cat([slots, slots[:3]])
    workspace = backend.read_cache(cache.to(device), layout, slots.to(device))
    torch.testing.assert_close(workspace.cpu(), reference.read_cache(cache, layout, slots), atol=0, rtol=0)


@pytest.mark.parametrize(("rank", "rope"), WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(F32, FP8), (BF16, FP8), (F16, FP8), (F32, F32), (BF16, BF16), (F16, F16), (F32, BF16)]
)
def test_write_is_bit_identical(backend, device, rank, rope, dtype, cache_dtype):
    latent, rope_key = embedded(latents(11, rank).to(dtype)), embedded(torch.randn(11, rope).to(dtype))
    check_write(backend, device, CacheLayout(rank, rope, cache_dtype), latent, rope_key)


@pytest.mark.parametrize("sizes", COMPACT, ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_compact_write_is_bit_identical(backend, device, sizes, dtype):
    latent = embedded(latents(11, sizes[0]).to(dtype))
    check_write(backend, device, CompactLayout(*sizes), latent, latent[:, :0])


@pytest.mark.parametrize("layout", [CacheLayout(32, 0, FP8), CacheLayout(32, 0, F32), CompactLayout(32, 8, 4)], ids=str)
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_rope_may_be_an_empty_slice_of_the_latent(backend, device, layout, tokens):
    latent, slots = latents(tokens, 32).to(device), ints(range(tokens))
    expected = written(reference, "cpu", layout, latent, torch.empty(tokens, 0), slots)
    for rope in latent[:, :0], latent[:, 32:]:
        cache = written(backend, device, layout, latent, rope, slots)
        assert torch.equal(cache.cpu().view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("rank", [2, 128])
def test_write_picks_the_twins_scale_among_close_ones(backend, device, rank):
    """Two values often leave the errors tied, and with 128 every significand wins somewhere."""
    latent = torch.randn(128, rank).bfloat16()
    check_write(backend, device, CacheLayout(rank, 0, FP8), latent, latent[:, :0])


@pytest.mark.parametrize("sixteenths", range(9, 17))
def test_write_rounds_after_multiplying_by_the_fp32_reciprocal(backend, device, sixteenths):
    """A division, or a multiplication fused with the rounding, would send some of these near-ties the other way."""
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float() * sixteenths / 16
    ties = (grid[1:] + grid[:-1]) / 2
    near = torch.stack([ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])]).view(-1, 2)
    latent = torch.cat([near, -grid[-14:].expand(len(near), 14)], dim=1)  # exact at this scale, so that it wins
    check_write(backend, device, CacheLayout(16, 0, FP8), latent, latent[:, :0])


def test_write_rounds_ties_and_subnormals_to_even(backend, device):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.stack([grid[:-1], ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    latent = torch.cat([torch.cat([values, -values]).view(24, 42), torch.tensor([448.0, -0.0]).expand(24, 2)], dim=1)
    bf16_ties = 1 + torch.arange(192.0).view(24, 8) / 256
    check_write(backend, device, CacheLayout(44, 8, FP8), latent, bf16_ties)
    check_write(backend, device, CompactLayout(52, 8, 2), torch.cat([latent, bf16_ties], dim=1), latent[:, :0])


@pytest.mark.parametrize("layout", [CacheLayout(32, 0, FP8), CompactLayout(32, 8, 4)], ids=str)
def test_scales_at_any_magnitude(backend, device, layout):
    powers = 2.0 ** torch.tensor([-130, -101, -100, -99, -9, 0, 1, 50, 118])
    edges = (28 * torch.arange(9, 17)[:, None] * powers).flatten()
    peaks = torch.cat([edges, edges.nextafter(2 * edges), edges.nextafter(0 * edges), torch.zeros(1)])
    latent = peaks[:, None] * torch.cat([-torch.ones(len(peaks), 1), torch.rand(len(peaks), 31) ** 9], dim=1)
    check_write(backend, device, layout, latent, latent[:, :0])
    check_read(backend, device, layout, latent)


@pytest.mark.parametrize(
    "layout", [*(CacheLayout(256, 8, dtype) for dtype in (FP8, BF16, F32)), CompactLayout(264, 8, 2)], ids=str
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_values_read_back_non_finite(backend, device, layout, bad):
    slots, tokens = ints([0, 1, 2]), torch.randn(3, 264)
    tokens[0, 130] = tokens[1, 260] = bad
    cache = written(backend, device, layout, *tokens.split([layout.rank, layout.rope], dim=1), slots)
    for finite in backend.read_cache(cache, layout, slots.to(device)), reference.read_cache(cache.cpu(), layout, slots):
        finite = finite.isfinite()
        assert not finite[0, 130] and not finite[1, 260] and finite[2].all()


@pytest.mark.parametrize(("rank", "rope"), WIDTHS)
@pytest.mark.parametrize("cache_dtype", [FP8, F32, BF16, F16])
def test_read_is_exact(backend, device, rank, rope, cache_dtype):
    latent = latents(37, rank) * 2.0 ** torch.randint(-12, 12, (37, rank))
    check_read(backend, device, CacheLayout(rank, rope, cache_dtype), latent)


@pytest.mark.parametrize("sizes", COMPACT, ids=str)
def test_compact_read_is_exact(backend, device, sizes):
    latent = latents(37, sizes[0]) * 2.0 ** torch.randint(-12, 12, (37, sizes[0]))
    check_read(backend, device, CompactLayout(*sizes), latent)


@pytest.mark.parametrize("layout", [CacheLayout(32, 8, FP8), CacheLayout(32, 8, F32), CompactLayout(40, 8, 3)], ids=str)
def test_no_tokens(backend, device, layout):
    cache = written(backend, device, layout, torch.empty(0, layout.rank), torch.empty(0, layout.rope), ints([]))
    assert (cache.view(torch.uint8) == 0xFF).all()
    assert backend.read_cache(cache, layout, ints([]).to(device)).shape == (0, 40)


@pytest.mark.parametrize("layout", [CacheLayout(512, 64, FP8), CompactLayout(512, 64, 64)])
def test_deterministic_mode_commits_no_cache(layout):
    process = psutil.Process()
    torch.use_deterministic_algorithms(True)
    try:
        before, cache, after = process.memory_info().rss, layout.allocate(1 << 20, "cpu"), process.memory_info().rss
    finally:
        torch.use_deterministic_algorithms(False)
    assert after - before < cache.nbytes / 10
