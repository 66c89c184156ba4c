"""The boundary split: a step's prefill head reads a dequantised workspace, and its decode tail the cache in place."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mixpass.kernels.interface import Backend, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import Layout
from mixpass.ops import warm_up
from mixpass.ops.plan import CachePlan, Section

EXPANSION_BYTES = 256 << 20  # of keys and values at once; a longer context is expanded a few heads at a time

Partial = tuple[Tensor, Tensor]  # an output and its log-sum-exp


def _split_rope(joined: Tensor, rope: int) -> tuple[Tensor, ...]:
    return joined.split_with_sizes([joined.shape[-1] - rope, rope], dim=-1)


def _owners(section: Section, items: Tensor) -> Tensor:
    """Each row's request, to broadcast against its lists."""
    return section.requests.view(-1, *[1] * (items.ndim - 1))


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


@dataclass(slots=True)
class Keys:
    """A cache, and which of its items each row of the step reads.

    Those are the ones that `selected` [T, top-k] or [T, latents, top-k] lists, by their number in the request, unless
    no request of a section is longer than `top_k`. Otherwise they are all that are visible, or the last `window`.
    """

    kernels: Backend
    cache: Tensor
    layout: Layout
    plan: CachePlan
    scale: float
    softcap: float = 0.0
    window: int = 0
    selected: Tensor | None = None
    top_k: int = 0
    compressed: bool = False  # its items are not tokens, so the kernels' own causal rule does not apply

    def _items(self, section: Section, first_row: int) -> Tensor | None:
        if self.selected is not None and section.max_length > self.top_k:
            return self.selected[first_row : first_row + section.rows]
        if not self.compressed:
            return None
        items = torch.arange(section.max_length, dtype=torch.int32, device=self.cache.device)
        return items.where(items < section.visible[:, None], -1)

    def rows(self, section: Section, indices: Tensor | None = None) -> Rows:
        return Rows(
            section.query_starts, section.lengths, section.max_queries, section.max_length, self.window, indices
        )

    def workspace(self, section: Section) -> tuple[Tensor, ...]:
        """The latents and the rope keys, each [tokens, latents, width]."""
        rows = self.kernels.read_cache(self.cache, self.layout, section.places)
        return _split_rope(rows.view(len(section.places), self.layout.latents, rows.shape[1]), self.layout.rope)

    def prefill(self, query: Tensor, query_rope: Tensor) -> Partial:
        section = self.plan.absorbed
        if (items := self._items(section, self.plan.expanded.rows)) is not None:
            items = (items + section.starts[_owners(section, items)]).where(items >= 0, -1)
        latent, rope = self.workspace(section)
        held = WorkspaceKeys(latent, rope, None, section.starts)
        return self.kernels.prefill(query, query_rope, held, self.rows(section, items), self.scale, self.softcap)

    def decode(self, query: Tensor, query_rope: Tensor) -> Partial:
        section, page_size = self.plan.decode, self.plan.page_size
        if (items := self._items(section, self.plan.expanded.rows + self.plan.absorbed.rows)) is not None:
            pages = section.places[_owners(section, items), items // page_size]
            items = (pages * page_size + items % page_size).where(items >= 0, -1)
        paged = PagedKeys(self.cache, self.layout, section.places, page_size)
        return self.kernels.decode(query, query_rope, paged, self.rows(section, items), self.scale, self.softcap)


def _one_softmax(partials: Sequence[Partial], sinks: Tensor | None, invariant: bool = False) -> Tensor:
    """Joins attention over several caches. A sink is one more key, with no value."""
    if len(partials) == 1 and sinks is None:
        return partials[0][0]
    outputs, lses = zip(*partials, strict=True)
    scores = torch.stack([*lses, *([] if sinks is None else [sinks.expand_as(lses[0])])])[..., None]
    if invariant:  # On a CPU, softmax and addcmul round a tensor's last few elements in another way than the rest.
        weights = (scores - scores.amax(0)).exp()
        terms = map(torch.mul, outputs, weights / functools.reduce(torch.add, weights))
        return functools.reduce(torch.add, terms).to(outputs[0].dtype)
    shares = scores.softmax(dim=0)
    total = outputs[0] * shares[0]
    for output, share in zip(outputs[1:], shares[1:], strict=False):
        total.addcmul_(output, share)
    return total.to(outputs[0].dtype)


@dataclass(slots=True)
class SplitAttention:
    """One layer's attention. Without `key_up` and `value_up`, queries and outputs are in the latent's own space."""

    sources: Sequence[Keys]  # the tokens, then any compressed entries
    key_up: Tensor | None  # [heads, nope, rank]
    value_up: Tensor | None  # [heads, value, rank]
    sinks: Tensor | None  # [heads]
    invariant: bool = False  # Then all rows come in the decode section.

    def __call__(self, query: Tensor) -> Tensor:
        """query [T, heads, nope + rope] to [T, heads, value]. The step's own latents must be in the cache."""
        if query.is_cuda:
            self._warm_up(query)
        parts = []
        if first := self.sources[0].plan.expanded.rows:
            parts.append(self._expanded(query[:first]))
        if first < query.shape[0]:
            parts.append(self._absorbed(query[first:] if first else query))
        return _joined(parts).contiguous()

    def _warm_up(self, query: Tensor) -> None:
        widths = (
            None if self.key_up is None or self.value_up is None else (self.key_up.shape[1], self.value_up.shape[1])
        )
        for keys in self.sources:
            sizes = keys.kernels, keys.layout, keys.plan.page_size, query.shape[1], query.dtype, query.device
            scoring = query.shape[2] == keys.layout.rope, keys.softcap
            if not keys.compressed:
                warm_up.attention(*sizes, 0, widths, *scoring)
            if keys.compressed or keys.selected is not None:
                lists = 1 if keys.selected is None else keys.selected.shape[1:-1].numel()
                warm_up.attention(*sizes, lists, None, *scoring)

    def _expanded(self, query: Tensor) -> Tensor:
        (source,) = self.sources
        assert self.key_up is not None and self.value_up is not None
        kernels, section = source.kernels, source.plan.expanded
        latents, ropes = (part.to(query.dtype) for part in source.workspace(section))
        head_bytes = len(latents) * (self.key_up.shape[1] + self.value_up.shape[1]) * query.itemsize
        group, at_once = query.shape[1] // source.layout.latents, max(1, EXPANSION_BYTES // head_bytes)
        parts = []
        for number, first in itertools.product(range(source.layout.latents), range(0, group, at_once)):
            heads = slice(number * group + first, number * group + min(first + at_once, group))
            latent, rope = latents[:, number, None], ropes[:, number]
            ups = self.key_up[heads], self.value_up[heads]
            keys, values = (kernels.head_linear(latent.expand(-1, len(up), -1), up) for up in ups)
            nope, query_rope = _split_rope(query[:, heads], source.layout.rope)
            held = WorkspaceKeys(keys, rope, values, section.starts)
            partial = kernels.prefill(nope, query_rope, held, source.rows(section), source.scale, source.softcap)
            parts.append(_one_softmax([partial], None if self.sinks is None else self.sinks[heads]))
        return _joined(parts, dim=1)

    def _absorbed(self, query: Tensor) -> Tensor:
        tokens = self.sources[0]
        query, query_rope = _split_rope(query, tokens.layout.rope)
        if self.key_up is not None:
            query = tokens.kernels.head_linear(query, self.key_up.mT)
        parts = []
        if boundary := tokens.plan.absorbed.rows:
            head = query[:boundary], query_rope[:boundary]
            partials = [source.prefill(*head) for source in self.sources if source.plan.absorbed.max_length]
            parts.append(_one_softmax(partials, self.sinks))
            query, query_rope = query[boundary:], query_rope[boundary:]
        if tokens.plan.decode.rows:
            partials = [source.decode(query, query_rope) for source in self.sources if source.plan.decode.max_length]
            parts.append(_one_softmax(partials, self.sinks, self.invariant))
        return _joined(parts) if self.value_up is None else tokens.kernels.head_linear(_joined(parts), self.value_up)
