"""The attention operators: one with no cache, and the boundary-split one on the paged cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mixpass.ops.backends import load_backend
from mixpass.ops.cache import layout_of
from mixpass.ops.library import define, flattened, rows_dense
from mixpass.ops.plan import CachePlan
from mixpass.ops.split import Keys, SplitAttention
from mixpass.ops.stateless import attend


def _attention_fake(query: Tensor, latent: Tensor, rope: Tensor, key_up: Any, value_up: Any, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], latent.shape[-1] if value_up is None else value_up.shape[1])


@define(_attention_fake)
def latent_attention(
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    key_up: Tensor | None,
    value_up: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    bias: Tensor | None,
) -> Tensor:
    """Attention with no cache, to [batch, queries, heads, value].

    query [batch, queries, heads, nope + rope], latent [batch, keys, rank], rope [batch, keys, rope], key_up
    [heads, nope, rank], value_up [heads, value, rank], sinks [heads], bias [batch, heads, queries, keys] or less.
    """
    return attend(query, latent, rope, key_up, value_up, sinks, scale, bias)


class Activations(NamedTuple):
    query: Tensor
    latent: Tensor
    rope: Tensor | None
    entries: Tensor | None
    selected: Tensor | None


class AttentionWeights(NamedTuple):
    key_up: Tensor | None
    value_up: Tensor | None
    sinks: Tensor | None


class AttentionSettings(NamedTuple):
    scale: float
    window: int  # `split.Keys` explains this and `top_k`
    top_k: int
    tail: int  # as in `CacheSpec`


class PagedCaches(NamedTuple):
    cache: Tensor
    entry_cache: Tensor | None
    plan_tensors: Sequence[Tensor]
    plan_counts: Sequence[int]


def _split_fake(query: Tensor, latent: Tensor, rope: Any, entries: Any, selected: Any, *others: Any) -> Tensor:
    return _attention_fake(query, latent, rope, *others)


@define(_split_fake, mutates=["cache", "entry_cache"])
@flattened
def split_attention(
    step: Activations, weights: AttentionWeights, settings: AttentionSettings, caches: PagedCaches, backend: str
) -> Tensor:
    """Causal `latent_attention` for the packed rows of a step, with no batch axis, over a paged cache.

    The step's latents go to the cache first and are read back from there, so a token sees the same rounded keys
    however its prompt was chunked, and on either side of the split. Compressed `entries` go to a second cache, which
    joins the same softmax. `selected` picks among the entries if there are any, and else among the tokens.
    """
    kernels = load_backend(backend)

    def written(number: int, cache: Tensor, latent: Tensor, rope: Tensor | None, **reading: Any) -> Keys:
        rope = latent[:, :0] if rope is None else rope
        layout = layout_of(cache, latent.shape[1], rope.shape[1], settings.tail)
        plan = CachePlan.unpack(caches.plan_tensors, caches.plan_counts, number)
        if plan.slots.shape[0]:
            kernels.write_cache(cache, layout, rows_dense(latent), rows_dense(rope), plan.slots)
        return Keys(kernels, cache, layout, plan, settings.scale, **reading)

    sources = [written(0, caches.cache, step.latent, step.rope, window=settings.window)]
    if step.entries is not None and caches.entry_cache is not None:
        sources.append(written(1, caches.entry_cache, step.entries, None, compressed=True))
    sources[-1].selected, sources[-1].top_k = step.selected, settings.top_k
    return SplitAttention(sources, *weights)(rows_dense(step.query))
