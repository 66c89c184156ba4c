"""Latent attention with no cache of its own, in whichever of its two forms costs less."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.ops.library import define

CPU_QUERIES = 256  # at once: each block of queries skips the keys that are hidden from all of it
SCORE_BYTES = 256 << 20  # of the absorbed form's scores at once
FAR_BELOW = 1e30  # a bias so far below its row's largest hides a key, whatever the score


def _expanding_is_cheaper(queries: int, keys: int, key_up: Tensor, value_up: Tensor) -> bool:
    """Absorbing projects each query and pays the latent's width for each pair; expanding projects each key."""
    rank, width = key_up.shape[2], key_up.shape[1] + value_up.shape[1]
    return queries * keys * (2 * rank - width) > (keys - queries) * rank * width


def _blocks(queries: int, at_once: int, bias: Tensor | None) -> list[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys that they can see, and their bias. On a GPU, reading the bias would synchronize."""
    blocks = []
    for start in range(0, queries, at_once):
        rows, keys = slice(start, start + at_once), slice(None)
        own = bias if bias is None or bias.shape[2] == 1 else bias[:, :, rows]
        if own is not None and own.is_cpu and own.shape[3] > 1:
            hidden = own < own.amax(-1, keepdim=True) - FAR_BELOW
            seen = hidden.flatten(0, 2).all(0).logical_not_().nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1)
            own = own[..., keys]
        blocks.append((rows, keys, own))
    return blocks


def _expanded(
    query: Tensor, latent: Tensor, rope: Tensor, key_up: Tensor, value_up: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    heads, value = value_up.shape[:2]
    keys, values = (F.linear(latent, up.flatten(0, 1)).unflatten(2, up.shape[:2]) for up in (key_up, value_up))
    operands = [query, torch.cat([keys, rope[:, :, None].expand(-1, -1, heads, -1)], -1), values]
    if query.is_cpu:  # its fused attention takes one width only
        width = max(query.shape[3], value)
        operands = [F.pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in operands]
    query, keys, values = (x.transpose(1, 2) for x in operands)
    parts = [
        F.scaled_dot_product_attention(query[:, :, rows], keys[:, :, seen], values[:, :, seen], own, scale=scale)
        for rows, seen, own in _blocks(query.shape[2], CPU_QUERIES if query.is_cpu else query.shape[2], bias)
    ]
    return torch.cat([part[..., :value].transpose(1, 2) for part in parts], 1)


def _absorbed(
    query: Tensor, latent: Tensor, rope: Tensor, sinks: Tensor | None, scale: float, bias: Tensor | None, softcap: float
) -> Tensor:
    batch, queries, heads, width = query.shape
    query, query_rope = query.split([width - rope.shape[2], rope.shape[2]], -1)
    at_once = max(1, SCORE_BYTES // (batch * heads * latent.shape[1] * 4))
    parts = []
    for rows, seen, own in _blocks(queries, min(at_once, CPU_QUERIES) if query.is_cpu else at_once, bias):
        scores = query_rope[:, rows].flatten(1, 2) @ rope[:, seen].mT
        if query.shape[3]:
            scores.baddbmm_(query[:, rows].flatten(1, 2), latent[:, seen].mT, beta=scale, alpha=scale)
        else:
            scores *= scale
        scores = scores.unflatten(1, (-1, heads)).to(torch.promote_types(scores.dtype, torch.float32))
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        if own is not None:
            scores += own.transpose(1, 2)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None]).sigmoid()
        weights.masked_fill_(scores.amax(-1, keepdim=True) == -torch.inf, 0)
        parts.append((weights.flatten(1, 2).to(latent.dtype) @ latent[:, seen]).unflatten(1, (-1, heads)))
    return torch.cat(parts, 1)


def attention_fake(query: Tensor, latent: Tensor, rope: Tensor, key_up: Any, value_up: Any, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], latent.shape[-1] if value_up is None else value_up.shape[1])


@define(attention_fake)
def latent_attention(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    key_up: Tensor | None,
    value_up: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    bias: Tensor | None,
    softcap: float = 0.0,
) -> Tensor:
    """Attention with no cache, to [batch, queries, heads, value].

    query [batch, queries, heads, nope + rope], latent [batch, keys, rank], rope [batch, keys, rope], key_up
    [heads, nope, rank], value_up [heads, value, rank], sinks [heads], bias [batch, heads, queries, keys] or less.

    With several latents, `latent` and `rope` are [batch, keys, latents, width], and each serves an equal run of the
    heads. With a `nope` of 0 the latent is only the value and `rope` is the whole key, which is ordinary attention. A
    positive `softcap` turns a score into `softcap * tanh(score / softcap)`, before the bias.

    A CPU computes in fp32, since most are far slower in half precision.
    """
    if latent.ndim == 4:

        def shares(x: Tensor | None, dim: int) -> Sequence[Tensor | None]:
            return [x] * latent.shape[2] if x is None or x.shape[dim] == 1 else x.chunk(latent.shape[2], dim)

        weights = (shares(x, 0) for x in (key_up, value_up, sinks))
        groups = zip(shares(query, 2), latent.unbind(2), rope.unbind(2), *weights, shares(bias, 1), strict=True)
        return torch.cat([latent_attention(*group[:-1], scale, group[-1], softcap) for group in groups], 2)
    dtype = query.dtype
    working = torch.promote_types(dtype, torch.float32) if query.is_cpu else dtype
    query, latent, rope = query.to(working), latent.to(working), rope.to(working)
    if bias is not None and bias.itemsize > working.itemsize:  # its lowest number must not become -inf
        bias = bias.where(bias.isneginf(), bias.clamp(min=torch.finfo(working).min))
    bias = None if bias is None else bias.to(working)
    with torch.autocast(query.device.type, enabled=False):
        if key_up is None or value_up is None:
            return _absorbed(query, latent, rope, sinks, scale, bias, softcap).to(dtype)
        key_up, value_up = key_up.to(working), value_up.to(working)
        if sinks is None and not softcap and _expanding_is_cheaper(query.shape[1], latent.shape[1], key_up, value_up):
            return _expanded(query, latent, rope, key_up, value_up, scale, bias).to(dtype).contiguous()
        nope, query_rope = query.split([key_up.shape[1], rope.shape[2]], -1)
        query = torch.cat([torch.einsum("bqhn,hnr->bqhr", nope, key_up), query_rope], -1)
        out = _absorbed(query, latent, rope, sinks, scale, bias, softcap)
        return torch.einsum("bqhr,hvr->bqhv", out, value_up).to(dtype).contiguous()
