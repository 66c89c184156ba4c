"""Inputs for the kernels, as hostile as the interface allows, and the checks of their outputs."""

import dataclasses
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mixpass.kernels import reference, tolerances
from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


class Size(NamedTuple):
    heads: int
    rank: int
    rope: int
    nope: int
    value: int
    tail: int = 0  # with one, an fp8 cache has the compact layout
    latents: int = 1
    ordinary: bool = False  # the latent is only the value


SIZES = {
    "tiny": Size(4, 32, 8, 16, 20),
    "no-rope": Size(4, 56, 0, 16, 20),
    "ragged": Size(3, 200, 24, 40, 72),  # no power of two, and a partial scale group
    "trained": Size(9, 256, 128, 32, 64),
    "v2-lite": Size(16, 512, 64, 128, 128),
    "glm-lite": Size(20, 512, 64, 192, 256),
    "minicpm": Size(40, 256, 32, 64, 64),
    "kimi": Size(64, 512, 64, 128, 128),
    "v3": Size(128, 512, 64, 128, 128),
}
GROUPED_SIZES = {
    "granite": Size(4, 64, 64, 0, 64, latents=2, ordinary=True),
    "multi-head": Size(3, 21, 24, 0, 21, latents=3, ordinary=True),  # an odd value cannot be read in pairs
    "multi-query": Size(20, 16, 40, 0, 16, ordinary=True),
    "two-latents": Size(6, 136, 8, 16, 20, latents=2),
}
COMPACT_SIZES = {
    "tiny": Size(4, 32, 0, 32, 32, tail=8),
    "ragged": Size(3, 171, 0, 171, 171, tail=22),  # an odd count of e4m3 values, and a partial scale group
    "v4-flash": Size(64, 512, 0, 512, 512, tail=64),
    "v4-pro": Size(128, 512, 0, 512, 512, tail=64),
}


def moved(value, device):
    """A tensor, or a dataclass of them, on `device` with its strides kept."""
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{name: moved(field, device) for name, field in vars(value).items()})
    if not isinstance(value, Tensor) or value.device.type == device:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)


def embedded(tensor, margin=3):
    """The same values as a view into a wider tensor of NaN. An odd margin also misaligns it."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 2 * margin), torch.nan)
    return wide.narrow(-1, margin, tensor.shape[-1]).copy_(tensor)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def poisoned_cache(layout, slots):
    """All ones is NaN in every type that a cache holds."""
    cache = layout.allocate(slots, "cpu")
    cache.view(torch.uint8).fill_(0xFF)
    return cache


def latents(count, rank):
    """Each scale group has a size of its own, so that mixing up the scales shows."""
    sizes = 0.1 * 0.5 ** torch.randint(0, 3, (count, -(-rank // 64)))
    return torch.randn(count, rank) * sizes.repeat_interleave(64, dim=1)[:, :rank]


@dataclasses.dataclass(frozen=True)
class Attention:
    """The arguments of `decode` or `prefill`."""

    query: Tensor
    query_rope: Tensor
    keys: PagedKeys | WorkspaceKeys
    rows: Rows
    scale: float
    softcap: float = 0.0

    @property
    def kernel(self):
        return "decode" if isinstance(self.keys, PagedKeys) else "prefill"

    def run(self, backend, device="cpu"):
        out, lse = getattr(backend, self.kernel)(*vars(moved(self, device)).values())
        return out.cpu(), lse.cpu()

    def check(self, backend, device):
        out, lse = self.run(backend, device)
        exact, exact_lse = dataclasses.replace(self, query=self.query.float()).run(reference)
        assert (out.dtype, out.shape) == (self.query.dtype, exact.shape)
        stored = self.keys.cache if self.kernel == "decode" else self.keys.keys
        assert tolerances.attention_error(self.kernel, stored.dtype, (out, lse), (exact, exact_lse)) <= 1
        assert not out[exact_lse == -torch.inf].any() and (lse.dtype, lse.shape) == (F32, exact_lse.shape)


def _read_positions(requests, window):
    """For each request of (queries, length), the positions that some row reads."""
    return [
        torch.arange(max(0, length - queries - window + 1) if window else 0, length) for queries, length in requests
    ]


def _rows(requests, window, top_k, places):
    """With `top_k`, rows list their request's `places` in any order, with gaps. The second row lists none."""
    queries, lengths = zip(*requests, strict=True)
    indices = None
    if top_k:
        indices = torch.full((sum(queries), top_k), -1, dtype=torch.int32)
        owners = [own for own, count in zip(places, queries, strict=True) for _ in range(count)]
        for listed, own in zip(indices, owners, strict=True):
            chosen = own[torch.randperm(len(own))[: top_k - top_k // 8]]
            listed[torch.randperm(top_k)[: len(chosen)]] = chosen.int()
        indices[1:2] = -1
    return Rows(ints([0, *accumulate(queries)]), ints(lengths), max(queries), max(lengths), window, indices)


def with_a_list_for_each_latent(case, latents):
    lists = torch.stack(
        [case.rows.indices.where(torch.rand(case.rows.indices.shape) < 0.7, -1) for _ in range(latents)], 1
    )
    return dataclasses.replace(case, rows=dataclasses.replace(case.rows, indices=lists))


def _attention(size, width, dtype, keys, rows, margin):
    """Scores have a deviation near 1.5, so the softmax is neither flat nor one-hot."""
    width = 0 if size.ordinary else width
    query = torch.randn(size.heads, int(rows.query_starts[-1]), width + size.rope).to(dtype)
    query = embedded(query, margin).transpose(0, 1) if margin else query.transpose(0, 1).contiguous()
    return Attention(query[..., :width], query[..., width:], keys, rows, 20 / (width + size.rope) ** 0.5)


def paged_keys(layout, requests, page_size, window=0):
    """The keys, and each request's slots. Pages are shuffled.

    Unread slots hold NaN, and unread page-table entries point far outside the cache.
    """
    width = max(length for _, length in requests) // page_size + 2
    pages = torch.randperm(len(requests) * width).view(-1, width) + 1
    cache = poisoned_cache(layout, (pages.numel() + 1) * page_size)
    table = ints([2**30 + 12345, -(2**30) - 321])[torch.randint(2, pages.shape)]
    places = []
    for request, positions in enumerate(_read_positions(requests, window)):
        page = positions // page_size
        table[request, page] = pages[request, page].int()
        slots = pages[request, page] * page_size + positions % page_size
        count = len(slots) * layout.latents
        reference.write_cache(cache, layout, latents(count, layout.rank), torch.randn(count, layout.rope) / 10, slots)
        places.append(slots)
    return PagedKeys(cache, layout, table, page_size), places


def decode_case(size, requests, dtype=BF16, cache_dtype=FP8, page_size=16, window=0, top_k=0, margin=0, stored_page=0):
    layout = CacheLayout(size.rank, size.rope, cache_dtype, size.latents)
    if size.tail and layout.quantized:
        layout = CompactLayout(size.rank, size.tail, stored_page or page_size)
    keys, places = paged_keys(layout, requests, page_size, window)
    return _attention(size, size.rank, dtype, keys, _rows(requests, window, top_k, places), margin)


def prefill_case(size, requests, dtype=BF16, keys_dtype=None, expanded=False, window=0, top_k=0, margin=0):
    """Requests lie in reverse order. Unread rows hold NaN, and a start is negative where a window allows."""
    read = _read_positions(requests, window)
    starts, end = [], 0
    for positions in reversed(read):
        starts.insert(0, end + 2 - int(positions[0]))
        end += 2 + len(positions)
    places = [start + positions for start, positions in zip(starts, read, strict=True)]
    used = torch.cat(places)

    def workspace(*shape):
        rows = torch.full((end + 1, *shape), torch.nan)
        rows[used] = torch.randn(len(used), *shape) / 10
        rows = rows.to(keys_dtype or dtype)
        return embedded(rows, margin) if margin else rows

    keys, rope = workspace(size.latents, size.rank + size.rope).split([size.rank, size.rope], dim=2)
    rope, values = rope.squeeze(1), None
    if expanded:
        keys, values = workspace(size.heads, size.nope + size.value).split([size.nope, size.value], dim=2)
    rows = _rows(requests, window, top_k, places)
    return _attention(size, keys.shape[2], dtype, WorkspaceKeys(keys, rope, values, ints(starts)), rows, margin)


@dataclasses.dataclass(frozen=True)
class Indexer:
    """The arguments of `index_scores`."""

    query: Tensor
    weights: Tensor
    keys: PagedKeys
    requests: Tensor
    counts: Tensor
    width: int

    def run(self, backend, device="cpu"):
        return backend.index_scores(*vars(moved(self, device)).values()).cpu()

    def check(self, backend, device):
        scores, exact = self.run(backend, device), self.run(reference)
        assert (scores.dtype, scores.shape) == (F32, exact.shape) and tolerances.scores_error(scores, exact) <= 1


def indexer_case(heads, rank, rows, dtype=F32, cache_dtype=FP8, page_size=16, spare=0, margin=0):
    """`rows` lists each row's (request, count). The scores are `spare` wider than the greatest count."""
    requests, counts = zip(*rows, strict=True)
    lengths = [max((count for own, count in rows if own == request), default=0) for request in range(max(requests) + 1)]
    keys, _ = paged_keys(CacheLayout(rank, 0, cache_dtype), [(1, length) for length in lengths], page_size)
    query, weights = torch.randn(len(rows), heads, rank).to(dtype), torch.randn(len(rows), heads)
    if margin:
        query, weights = embedded(query.transpose(0, 1), margin).transpose(0, 1), embedded(weights, margin)
    return Indexer(query, weights, keys, ints(requests), ints(counts), max(counts) + spare)


def linear(backend, x, weight, bias):
    (out,) = backend.linears(x, [weight], [bias])
    return out
