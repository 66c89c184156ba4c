"""The attention operators: one with no cache, and the boundary-split one on the paged cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mixpass.ops.backends import load_backend
from mixpass.ops.cache import layout_of
from mixpass.ops.library import define, rows_dense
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


def _split_fake(query: Tensor, latent: Tensor, rope: Any, entries: Any, selected: Any, *others: Any) -> Tensor:
    return _attention_fake(query, latent, rope, *others)


@define(_split_fake, mutates=["cache", "entry_cache"])
def split_attention(
    query: Tensor,
    latent: Tensor,
    rope: Tensor | None,
    entries: Tensor | None,
    selected: Tensor | None,
    key_up: Tensor | None,
    value_up: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    window: int,
    top_k: int,
    tail: int,
    cache: Tensor,
    entry_cache: Tensor | None,
    plan_tensors: Sequence[Tensor],
    plan_counts: Sequence[int],
    backend: str,
) -> Tensor:
    """Causal `latent_attention` for the packed rows of a step, with no batch axis, over a paged cache.

    The step's latents go to the cache first and are read back from there, so a token sees the same rounded keys
    however its prompt was chunked, and on either side of the split. Compressed `entries` go to a second cache, which
    joins the same softmax. `selected` picks among the entries if there are any, and else among the tokens.
    `split.Keys` explains `window` and `top_k`, and `CacheSpec` explains `tail`.
    """
    kernels = load_backend(backend)

    def written(cache: Tensor, number: int, latent: Tensor, rope: Tensor | None, *reading: Any) -> Keys:
        rope = latent[:, :0] if rope is None else rope
        layout, plan = (
            layout_of(cache, latent.shape[1], rope.shape[1], tail),
            CachePlan.unpack(plan_tensors, plan_counts, number),
        )
        if plan.slots.shape[0]:
            kernels.write_cache(cache, layout, rows_dense(latent), rows_dense(rope), plan.slots)
        return Keys(kernels, cache, layout, plan, scale, *reading)

    if entries is None or entry_cache is None:
        sources = [written(cache, 0, latent, rope, window, selected, top_k)]
    else:
        sources = [
            written(cache, 0, latent, rope, window),
            written(entry_cache, 1, entries, None, 0, selected, top_k, True),
        ]
    return SplitAttention(sources, key_up, value_up, sinks)(rows_dense(query))
