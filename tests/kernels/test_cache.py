import pytest
import torch

from mixpass.kernels import reference
from mixpass.kernels.layout import FP8, CacheLayout
from tests.kernels.cases import BF16, F16, F32, embedded, ints, latents, moved, poisoned_cache

WIDTHS = [(512, 64), (256, 128), (200, 24), (56, 0), (32, 8), (131, 3)]


def written(backend, device, layout, latent, rope, slots):
    cache = poisoned_cache(layout, 2 * len(slots) + 1).to(device)
    backend.write_cache(cache, layout, *(moved(tensor, device) for tensor in (latent, rope, slots)))
    return cache


def check_write(backend, device, layout, latent, rope):
    """Every byte of the cache is the twin's: padding is zero, and other slots are untouched."""
    slots = ints(torch.randperm(2 * len(latent))[: len(latent)])
    cache = written(backend, device, layout, latent, rope, slots).cpu()
    assert torch.equal(
        cache.view(torch.uint8), written(reference, "cpu", layout, latent, rope, slots).view(torch.uint8)
    )


@pytest.mark.parametrize(("rank", "rope"), WIDTHS)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(F32, FP8), (BF16, FP8), (F16, FP8), (F32, F32), (BF16, BF16), (F16, F16), (F32, BF16)]
)
def test_write_is_bit_identical(backend, device, rank, rope, dtype, cache_dtype):
    latent, rope_key = embedded(latents(11, rank).to(dtype)), embedded(torch.randn(11, rope).to(dtype))
    check_write(backend, device, CacheLayout(rank, rope, cache_dtype), latent, rope_key)


def test_write_rounds_ties_and_subnormals_to_even(backend, device):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.stack([grid[:-1], ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    latent = torch.cat([torch.cat([values, -values]), torch.tensor([448.0, -0.0]).expand(8, 2)], dim=1)
    bf16_ties = 1 + torch.arange(64.0).view(8, 8) / 256
    check_write(backend, device, CacheLayout(128, 8, FP8), latent, bf16_ties)


def test_write_picks_the_least_scale_at_any_magnitude(backend, device):
    edges = 448 * 2.0 ** torch.tensor([-130, -101, -100, -99, -9, 0, 1, 50, 118])
    peaks = torch.cat([edges, edges.nextafter(2 * edges), edges.nextafter(0 * edges), torch.zeros(1)])
    latent = peaks[:, None] * torch.cat([torch.rand(len(peaks), 31), -torch.ones(len(peaks), 1)], dim=1)
    check_write(backend, device, CacheLayout(32, 0, FP8), latent, latent[:, :0])


@pytest.mark.parametrize("cache_dtype", [FP8, BF16, F32])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_values_read_back_non_finite(backend, device, cache_dtype, bad):
    layout, slots, tokens = CacheLayout(256, 8, cache_dtype), ints([0, 1, 2]), torch.randn(3, 264)
    tokens[0, 130] = tokens[1, 260] = bad
    cache = written(backend, device, layout, tokens[:, :256], tokens[:, 256:], slots)
    for finite in backend.read_cache(cache, layout, slots.to(device)), reference.read_cache(cache.cpu(), layout, slots):
        finite = finite.isfinite()
        assert not finite[0, 130] and not finite[1, 260] and finite[2].all()


@pytest.mark.parametrize(("rank", "rope"), WIDTHS)
@pytest.mark.parametrize("cache_dtype", [FP8, F32, BF16, F16])
def test_read_is_exact(backend, device, rank, rope, cache_dtype):
    layout, slots = CacheLayout(rank, rope, cache_dtype), ints(torch.randperm(74)[:37])
    latent = latents(37, rank) * 2.0 ** torch.randint(-12, 12, (37, rank))
    cache = written(reference, "cpu", layout, latent, torch.randn(37, rope), slots)
    slots = torch.cat([slots, slots[:3]])
    workspace = backend.read_cache(cache.to(device), layout, slots.to(device))
    torch.testing.assert_close(workspace.cpu(), reference.read_cache(cache, layout, slots), atol=0, rtol=0)


@pytest.mark.parametrize("cache_dtype", [FP8, F32])
def test_no_tokens(backend, device, cache_dtype):
    layout = CacheLayout(32, 8, cache_dtype)
    cache = written(backend, device, layout, torch.empty(0, 32), torch.empty(0, 8), ints([]))
    assert (cache.view(torch.uint8) == 0xFF).all()
    assert backend.read_cache(cache, layout, ints([]).to(device)).shape == (0, 40)
