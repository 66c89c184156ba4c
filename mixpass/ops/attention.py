"""The boundary-split attention operator, on the paged cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mixpass.kernels.interface import INVARIANT
from mixpass.ops.backends import load_backend
from mixpass.ops.cache import layout_of
from mixpass.ops.library import define, rows_dense
from mixpass.ops.plan import CachePlan
from mixpass.ops.split import Keys, SplitAttention
from mixpass.ops.stateless import attention_fake


def _split_fake(query: Tensor, latent: Tensor, rope: Any, entries: Any, selected: Any, *others: Any) -> Tensor:
    return attention_fake(query, latent, rope, *others)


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
    window: int,  # `split.Keys` explains this and `top_k`
    top_k: int,
    tail: int,  # as in `CacheSpec`
    cache: Tensor,
    entry_cache: Tensor | None,
    plan_tensors: Sequence[Tensor],
    plan_counts: Sequence[int],
    backend: str,
    softcap: float = 0.0,
) -> Tensor:
    """Causal `latent_attention` for the packed rows of a step, with no batch axis, over a paged cache.

    The step's latents go to the cache first and are read back from there, so a token sees the same rounded keys
    however its prompt was chunked, and on either side of the split. Compressed `entries` go to a second cache, which
    joins the same softmax. `selected` picks among the entries if there are any, and else among the tokens.
    With several latents a token, `latent` and `rope` are [T, latents, width], and `selected` may be so too.
    """
    kernels = load_backend(backend)

    def written(number: int, cache: Tensor, latent: Tensor, rope: Tensor | None, **reading: Any) -> Keys:
        rope, latents = latent[..., :0] if rope is None else rope, 1
        if latent.ndim == 3:
            latents, latent, rope = latent.shape[1], latent.flatten(0, 1), rope.flatten(0, 1)
        layout = layout_of(cache, latent.shape[1], rope.shape[1], tail, latents)
        plan = CachePlan.unpack(plan_tensors, plan_counts, number)
        if plan.slots.shape[0]:
            kernels.write_cache(cache, layout, rows_dense(latent), rows_dense(rope), plan.slots)
        return Keys(kernels, cache, layout, plan, scale, softcap, **reading)

    sources = [written(0, cache, latent, rope, window=window)]
    if entries is not None and entry_cache is not None:
        sources.append(written(1, entry_cache, entries, None, compressed=True))
    invariant = backend.endswith(INVARIANT)  # Then a neighbour's length must not decide whether a row reads its list.
    sources[-1].selected, sources[-1].top_k = selected, 0 if invariant else top_k
    return SplitAttention(sources, key_up, value_up, sinks, invariant)(rows_dense(query))
