"""The reference implementation of every kernel, in plain torch. `interface.Backend` has the shapes."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.kernels.interface import ACTIVATIONS, HASH_FACTORS, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import (
    COMPACT_SCALE_GROUP,
    ERROR_STEPS,
    FP8,
    FP8_MAX,
    MIN_SCALE_EXPONENT,
    SCALE_GROUP,
    SCALE_SIXTEENTHS,
    CacheLayout,
    CompactLayout,
    Layout,
)
from mixpass.kernels.weights import CODES, GROUP, PEAK_OFFSETS, Packed, Weight, WeightFormat

ROWS_AT_ONCE = 128  # bounds the score matrix
WORDS_AT_ONCE = 1 << 18  # of a checksum: they stay in the cache while they are hashed
AMX_TILE_WIDTH = 32  # in bf16 values


def _parts(rows: Tensor, layout: CacheLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the e4m3 values, the scales and the rope key in quantised rows."""
    scales = rows.view(torch.float32).narrow(1, layout.scale_offset // 4, layout.groups)
    rope = rows.view(torch.bfloat16).narrow(1, layout.rope_offset // 2, layout.rope)
    return rows.view(FP8)[:, : layout.rank], scales, rope


def _spread(scales: Tensor, rank: int) -> Tensor:
    return scales.repeat_interleave(SCALE_GROUP, dim=1)[:, :rank]


def _grouped(values: Tensor, group: int) -> Tensor:
    return F.pad(values.float(), (0, -values.shape[1] % group)).unflatten(1, (-1, group))


def _exponent(peak: Tensor) -> Tensor:
    """Of the least power of two that brings `peak` within fp8's range."""
    return (peak.double() / FP8_MAX).log2().ceil().clamp(min=MIN_SCALE_EXPONENT)


def _quantize(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 values of groups [T, G, 128], in fp32, and their scales [T, G]. A tie goes to the first significand."""
    peak = groups.abs().amax(dim=2, keepdim=True)
    power = _exponent(peak).exp2().float()
    groups, peak = groups / power, peak / power
    significands = torch.tensor(SCALE_SIXTEENTHS, device=groups.device).view(-1, 1, 1, 1) / 16
    scales = torch.where(peak > FP8_MAX * significands, 2 * significands, significands)
    candidates = (groups * (1 / scales)).to(FP8).float()
    errors = ((groups - candidates * scales).abs() * ERROR_STEPS).int()
    best = (errors * errors).sum(dim=3, keepdim=True).argmin(dim=0, keepdim=True)
    return candidates.take_along_dim(best, dim=0)[0], (scales.gather(0, best)[0] * power)[..., 0]


def _compact_parts(cache: Tensor, layout: CompactLayout) -> tuple[Tensor, Tensor, Tensor]:
    """Views [pages, page size, width] of the e4m3 values as bytes, the bf16 tails and the scales."""
    sizes = layout.data_bytes, layout.scale_bytes
    parts = cache[:, : layout.page_size * sum(sizes)].split([layout.page_size * size for size in sizes], dim=1)
    data, scales = (part.unflatten(1, (layout.page_size, -1)) for part in parts)
    tails = data[..., layout.tail_offset :].view(torch.bfloat16)[..., : layout.tail]
    return data[..., : layout.rank - layout.tail], tails, scales[..., : layout.groups]


def _write_compact(cache: Tensor, layout: CompactLayout, latent: Tensor, slots: Tensor) -> None:
    values, tails, scales = _compact_parts(cache, layout)
    place, width = (slots // layout.page_size, slots % layout.page_size), values.shape[2]
    groups = _grouped(latent[:, :width], COMPACT_SCALE_GROUP)
    exponent = _exponent(groups.abs().amax(dim=2))
    values[place] = (groups / exponent.exp2().float()[..., None]).flatten(1)[:, :width].to(FP8).view(torch.uint8)
    tails[place] = latent[:, width:].bfloat16()
    scales[place] = (exponent + 127).nan_to_num(255, 255).to(torch.uint8)


def _read_compact(cache: Tensor, layout: CompactLayout, slots: Tensor) -> Tensor:
    values, tails, scales = (
        part[slots // layout.page_size, slots % layout.page_size] for part in _compact_parts(cache, layout)
    )
    scales = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(COMPACT_SCALE_GROUP, dim=1)
    return torch.cat([(values.view(FP8).float() * scales[:, : values.shape[1]]).bfloat16(), tails], dim=1)


def _cache_rows(slots: Tensor, layout: Layout) -> Tensor:
    return (slots.long()[:, None] * layout.latents + torch.arange(layout.latents, device=slots.device)).flatten()


def write_cache(cache: Tensor, layout: Layout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
    slots = _cache_rows(slots, layout)
    latent, rope, slots = (part[slots >= 0] for part in (latent, rope, slots))
    if isinstance(layout, CompactLayout):
        return _write_compact(cache, layout, latent, slots)
    if not layout.quantized:
        cache[slots] = torch.cat([latent, rope], dim=1).to(cache.dtype)
        return
    quantized, chosen = _quantize(_grouped(latent, SCALE_GROUP))
    rows = cache.new_zeros(len(slots), cache.shape[1])
    values, scales, rope_key = _parts(rows, layout)
    scales.copy_(chosen)
    values.copy_(quantized.flatten(1)[:, : layout.rank])
    rope_key.copy_(rope)
    cache[slots] = rows


def read_cache(cache: Tensor, layout: Layout, slots: Tensor) -> Tensor:
    slots = _cache_rows(slots, layout)
    if isinstance(layout, CompactLayout):
        return _read_compact(cache, layout, slots)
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
    queries: tuple[Tensor, Tensor],
    rows: Rows,
    scale: float,
    softcap: float,
    width: int,
    locate: Callable[[int, Tensor], Tensor],
    fetch: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """`locate` finds a request's positions; `fetch` gives the keys and values there, as [keys, L or H, width]."""
    query = torch.cat(queries, dim=2)
    out = query.new_zeros(*query.shape[:2], width)
    lse = query.new_empty(query.shape[:2], dtype=torch.float32)

    def attend(block: slice, places: Tensor, visible: Tensor, share: int = 0, shares: int = 1) -> None:
        """For one of `shares` equal parts of the heads and the latents."""
        keys, values = (part.float().chunk(shares, dim=1)[share] for part in fetch(places))
        own, own_out, own_lse = (part[block].chunk(shares, dim=1)[share] for part in (query, out, lse))
        grouped = own.float().unflatten(1, (keys.shape[1], -1))
        scores = scale * torch.einsum("tlhd,kld->tlhk", grouped, keys[..., -query.shape[2] :]).flatten(1, 2)
        weights, own_lse[:] = _weights(softcap * (scores / softcap).tanh() if softcap else scores, visible)
        own_out[:] = torch.einsum("tlhk,kld->tlhd", weights.unflatten(1, grouped.shape[1:3]), values).flatten(1, 2)

    if rows.indices is not None:
        for row, lists in enumerate(rows.indices if rows.indices.ndim == 3 else rows.indices[:, None]):
            for share, listed in enumerate(lists):
                places = listed[listed >= 0]
                attend(slice(row, row + 1), places, places >= 0, share, len(lists))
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


def _slots(keys: PagedKeys, request: int, positions: Tensor) -> Tensor:
    return keys.page_table[request, positions // keys.page_size] * keys.page_size + positions % keys.page_size


def decode(
    query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, scale: float, softcap: float = 0.0
) -> tuple[Tensor, Tensor]:
    def fetch(slots: Tensor) -> tuple[Tensor, Tensor]:
        tokens = read_cache(keys.cache, keys.layout, slots).unflatten(0, (len(slots), keys.layout.latents))
        return tokens, tokens[..., : keys.layout.rank]

    return _attend((query, query_rope), rows, scale, softcap, keys.layout.rank, functools.partial(_slots, keys), fetch)


def prefill(
    query: Tensor, query_rope: Tensor, keys: WorkspaceKeys, rows: Rows, scale: float, softcap: float = 0.0
) -> tuple[Tensor, Tensor]:
    values = keys.keys if keys.values is None else keys.values
    ropes = keys.rope if keys.rope.ndim == 3 else keys.rope[:, None].expand(-1, keys.keys.shape[1], -1)

    def locate(request: int, positions: Tensor) -> Tensor:
        return keys.starts[request] + positions

    def fetch(places: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([keys.keys[places], ropes[places]], dim=2), values[places]

    return _attend((query, query_rope), rows, scale, softcap, values.shape[2], locate, fetch)


def index_scores(
    query: Tensor, weights: Tensor, keys: PagedKeys, requests: Tensor, counts: Tensor, width: int
) -> Tensor:
    scores = query.new_full((len(query), width), -torch.inf, dtype=torch.float32)
    for request in requests.unique().tolist():
        rows = requests == request
        positions = torch.arange(int(counts[rows].max()), device=query.device)
        held = read_cache(keys.cache, keys.layout, _slots(keys, request, positions)).float()
        total = scores.new_zeros(int(rows.sum()), len(held))
        for head, weight in zip(query[rows].float().unbind(1), weights[rows].unbind(1), strict=True):
            total += (head @ held.T).relu() * weight[:, None]
        scores[rows, : len(held)] = total.masked_fill(positions >= counts[rows, None], -torch.inf)
    return scores


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    weight.check()
    weight = weight.row_major()
    form, (*_, outputs, inputs) = weight.format, weight.shape
    codes, device = weight.codes.view(torch.uint8), weight.codes.device
    if form.per_byte == 2:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    values = torch.tensor(CODES[str(form.codes)].values, dtype=torch.float32, device=device)[codes.int()]
    scales = weight.scales.view(form.scale_dtype).float().unflatten(-2, (form.parts, -1))
    scales = scales[..., torch.arange(outputs // form.parts, device=device) // form.block[0], :].flatten(-3, -2)
    return values.mul_(scales[..., torch.arange(inputs, device=device) // form.block[1]]).to(dtype)


def quantize(weight: Tensor, form: WeightFormat) -> Packed:
    """weight [out, in] as "uint4b8" or "uint8b128" codes, with a scale for each GROUP of inputs.

    The codes reach one further below zero than above, so a scale takes the sign that sends the group's peak there.
    """
    top, groups = 1 << CODES[str(form.codes)].bits - 1, weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    peak = torch.where(-low > high, low, high)
    units = (groups / peak).nan_to_num_(0)
    best, scales = torch.zeros_like(peak), peak * 0  # a group that is not finite gets NaN
    for offset in PEAK_OFFSETS:
        codes = (units * -(top + offset)).round_().clamp_(-top, top - 1)
        overlap = (codes * units).sum(2, keepdim=True)
        fitted = overlap / codes.square().sum(2, keepdim=True)  # the least-squares scale of these codes
        better = overlap * fitted > best
        best, scales = torch.where(better, overlap * fitted, best), torch.where(better, fitted * peak, scales)
    scales = scales.to(form.scale_dtype)
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-top, top - 1).add_(top).flatten(1).to(torch.uint8)
    return Packed(codes[:, ::2] | codes[:, 1::2] << 4 if form.per_byte == 2 else codes, scales[..., 0], form)


def ends_inside_a_tile(x: Tensor) -> bool:
    """With AMX, torch's matmul can read such rows past their end, and a NaN in one then reaches its neighbour."""
    return x.is_cpu and x.dtype == torch.bfloat16 and x.shape[-1] % AMX_TILE_WIDTH != 0


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    weight = dequantize(weight, x.dtype) if isinstance(weight, Packed) else weight
    if ends_inside_a_tile(x):
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return F.linear(x, weight, bias)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return [linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1)


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    out = x.new_empty(len(x), weight.shape[1])
    for expert in experts.unique().tolist():
        routed = experts == expert
        out[routed] = linear(x[routed], weight.expert(expert) if isinstance(weight, Packed) else weight[expert], None)
    return out


def fused_experts(
    x: Tensor, ids: Tensor, routing: Tensor, gate_up: Weight, down: Weight, activation: str, limit: float
) -> Tensor:
    tokens, choices = ((ids >= 0) & (ids < down.shape[0])).nonzero(as_tuple=True)
    experts, terms = ids[tokens, choices], routing.new_zeros(*ids.shape, x.shape[1])
    gate, up = routed_linear(x[tokens], gate_up, experts).float().chunk(2, dim=1)
    gated = ACTIVATIONS[activation](gate.clamp(max=limit)) * up.clamp(-limit, limit)
    terms[tokens, choices] = routed_linear(gated.to(x.dtype), down, experts) * routing[tokens, choices, None]
    return terms.sum(dim=1).to(x.dtype)


def checksum(words: Tensor) -> Tensor:
    total = words.new_zeros((), dtype=torch.int64)
    for first in range(0, len(words), WORDS_AT_ONCE):
        part = words[first : first + WORDS_AT_ONCE]
        places = torch.arange(first, first + len(part), device=words.device).int()
        hashes = places.mul_(HASH_FACTORS[0]).bitwise_xor_(part)
        for factor in HASH_FACTORS[1:]:
            hashes.bitwise_xor_(hashes >> 16 & 0xFFFF).mul_(factor)
        total += (hashes.long() & 0xFFFFFFFF).sum()
    return total
