"""The plain torch twin of every kernel. `interface.Backend` has the shapes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, FP8_MAX, MIN_SCALE_EXPONENT, SCALE_GROUP, CacheLayout

ROWS_AT_ONCE = 128  # bounds the score matrix


def _parts(rows: Tensor, layout: CacheLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the e4m3 values, the scales and the rope key in quantised rows."""
    scales = rows.view(torch.float32).narrow(1, layout.scale_offset // 4, layout.groups)
    rope = rows.view(torch.bfloat16).narrow(1, layout.rope_offset // 2, layout.rope)
    return rows.view(FP8)[:, : layout.rank], scales, rope


def _spread(scales: Tensor, rank: int) -> Tensor:
    return scales.repeat_interleave(SCALE_GROUP, dim=1)[:, :rank]


def write_cache(cache: Tensor, layout: CacheLayout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
    if not layout.quantized:
        cache[slots] = torch.cat([latent, rope], dim=1).to(cache.dtype)
        return
    groups = F.pad(latent.float(), (0, -layout.rank % SCALE_GROUP)).unflatten(1, (layout.groups, SCALE_GROUP))
    peak = groups.abs().amax(dim=2)
    exponent = (peak.double() / FP8_MAX).log2().ceil().clamp(min=MIN_SCALE_EXPONENT)
    rows = cache.new_zeros(len(slots), cache.shape[1])
    values, scales, rope_key = _parts(rows, layout)
    scales.copy_(exponent.exp2())
    values.copy_(latent.float() / _spread(scales, layout.rank))
    rope_key.copy_(rope)
    cache[slots] = rows


def read_cache(cache: Tensor, layout: CacheLayout, slots: Tensor) -> Tensor:
    if not layout.quantized:
        return cache[slots]
    values, scales, rope = _parts(cache[slots], layout)
    return torch.cat([(values.float() * _spread(scales, layout.rank)).bfloat16(), rope], dim=1)


def _weights(scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax over the visible keys, and its log-sum-exp."""
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(dim=-1)
    return (scores - lse[..., None]).exp().masked_fill(~visible, 0), lse


def _attend(
    query: Tensor,
    rows: Rows,
    scale: float,
    width: int,
    locate: Callable[[int, Tensor], Tensor],
    fetch: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """`locate` finds a request's positions; `fetch` gives the keys and values there, as [keys, 1 or H, width]."""
    out = query.new_zeros(*query.shape[:2], width)
    lse = query.new_empty(query.shape[:2], dtype=torch.float32)

    def attend(block: slice, places: Tensor, visible: Tensor) -> None:
        keys, values = (part.float() for part in fetch(places))
        weights, lse[block] = _weights(scale * torch.einsum("thd,khd->thk", query[block].float(), keys), visible)
        out[block] = torch.einsum("thk,khd->thd", weights, values)

    if rows.indices is not None:
        for row, listed in enumerate(rows.indices):
            places = listed[listed >= 0]
            attend(slice(row, row + 1), places, places >= 0)
        return out, lse
    starts = rows.query_starts.tolist()
    for request, length in enumerate(rows.lengths.tolist()):
        window, shift = rows.window or length, length - starts[request + 1]
        for first in range(starts[request], starts[request + 1], ROWS_AT_ONCE):
            last = min(first + ROWS_AT_ONCE, starts[request + 1])
            positions = torch.arange(max(0, first + shift - window + 1), last + shift, device=query.device)
            distance = torch.arange(first + shift, last + shift, device=query.device)[:, None, None] - positions
            attend(slice(first, last), locate(request, positions), (distance >= 0) & (distance < window))
    return out, lse


def decode(query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, scale: float) -> tuple[Tensor, Tensor]:
    def locate(request: int, positions: Tensor) -> Tensor:
        return keys.page_table[request, positions // keys.page_size] * keys.page_size + positions % keys.page_size

    def fetch(slots: Tensor) -> tuple[Tensor, Tensor]:
        tokens = read_cache(keys.cache, keys.layout, slots)[:, None]
        return tokens, tokens[..., : keys.layout.rank]

    return _attend(torch.cat([query, query_rope], dim=2), rows, scale, keys.layout.rank, locate, fetch)


def prefill(query: Tensor, query_rope: Tensor, keys: WorkspaceKeys, rows: Rows, scale: float) -> tuple[Tensor, Tensor]:
    values = keys.keys if keys.values is None else keys.values

    def locate(request: int, positions: Tensor) -> Tensor:
        return keys.starts[request] + positions

    def fetch(places: Tensor) -> tuple[Tensor, Tensor]:
        rope = keys.rope[places, None].expand(-1, keys.keys.shape[1], -1)
        return torch.cat([keys.keys[places], rope], dim=2), values[places]

    return _attend(torch.cat([query, query_rope], dim=2), rows, scale, values.shape[2], locate, fetch)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    out = x.new_empty(len(x), weight.shape[1])
    for expert in experts.unique().tolist():
        routed = experts == expert
        out[routed] = F.linear(x[routed], weight[expert])
    return out
