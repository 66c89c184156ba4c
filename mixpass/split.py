"""The boundary split: a step's prefill head reads a dequantised workspace, and its decode tail the cache in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mixpass.kernels.interface import Backend, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import CacheLayout
from mixpass.plan import Plan, Section

EXPANSION_BYTES = 256 << 20  # of keys and values at once; a longer context is expanded a few heads at a time


@dataclass(frozen=True, slots=True)
class SplitAttention:
    """One layer's attention. Without `key_up` and `value_up`, queries and outputs are in the latent's own space."""

    kernels: Backend
    cache: Tensor
    layout: CacheLayout
    key_up: Tensor | None  # [heads, nope, rank]
    value_up: Tensor | None  # [heads, value, rank]
    sinks: Tensor | None  # [heads]
    scale: float
    window: int

    def __call__(self, query: Tensor, plan: Plan) -> Tensor:
        """query [T, heads, nope + rope] to [T, heads, value]. The step's own latents must be in the cache."""
        parts = []
        first = plan.expanded.rows
        if first:
            parts.append(self._expanded(query[:first], plan.expanded))
        if first < len(query):
            parts.append(self._absorbed(query[first:], plan))
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()

    def _rows(self, section: Section) -> Rows:
        return Rows(section.query_starts, section.lengths, section.max_queries, section.max_length, self.window)

    def _split_rope(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.split_with_sizes([joined.shape[-1] - self.layout.rope, self.layout.rope], dim=-1)

    def _workspace(self, section: Section) -> tuple[Tensor, ...]:
        return self._split_rope(self.kernels.read_cache(self.cache, self.layout, section.places))

    def _sunk(self, out: Tensor, lse: Tensor, heads: slice = slice(None)) -> Tensor:
        """A sink is a key with no value: it takes its share of the weight."""
        return out if self.sinks is None else (out * (lse - self.sinks[heads]).sigmoid()[..., None]).to(out.dtype)

    def _expanded(self, query: Tensor, section: Section) -> Tensor:
        assert self.key_up is not None and self.value_up is not None
        latent, rope = self._workspace(section)
        latent, rope = latent.to(query.dtype)[:, None], rope.to(query.dtype)
        head_bytes = len(latent) * (self.key_up.shape[1] + self.value_up.shape[1]) * query.itemsize
        at_once = max(1, EXPANSION_BYTES // head_bytes)
        parts = []
        for first in range(0, query.shape[1], at_once):
            heads = slice(first, first + at_once)
            keys, values = (
                self.kernels.head_linear(latent.expand(-1, len(up), -1), up)
                for up in (self.key_up[heads], self.value_up[heads])
            )
            held = WorkspaceKeys(keys, rope, values, section.starts)
            nope, query_rope = self._split_rope(query[:, heads])
            out, lse = self.kernels.prefill(nope, query_rope, held, self._rows(section), self.scale)
            parts.append(self._sunk(out, lse, heads))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _absorbed(self, query: Tensor, plan: Plan) -> Tensor:
        query, query_rope = self._split_rope(query)
        if self.key_up is not None:
            query = self.kernels.head_linear(query, self.key_up.mT)
        parts = []
        if boundary := plan.absorbed.rows:
            latent, rope = self._workspace(plan.absorbed)
            held = WorkspaceKeys(latent[:, None], rope, None, plan.absorbed.starts)
            rows = self._rows(plan.absorbed)
            parts.append(
                self._sunk(*self.kernels.prefill(query[:boundary], query_rope[:boundary], held, rows, self.scale))
            )
            query, query_rope = query[boundary:], query_rope[boundary:]
        if plan.decode.rows:
            paged = PagedKeys(self.cache, self.layout, plan.decode.places, plan.page_size)
            parts.append(
                self._sunk(*self.kernels.decode(query, query_rope, paged, self._rows(plan.decode), self.scale))
            )
        out = torch.cat(parts) if len(parts) > 1 else parts[0]
        return out if self.value_up is None else self.kernels.head_linear(out, self.value_up)
