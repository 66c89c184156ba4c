"""On a GPU, a layer's first step launches each kernel that it may ever need, on no rows.

Triton compiles a kernel at its first launch. Otherwise the first request to outgrow a top-k would stall the others.
"""

import functools
from typing import Any

import torch

from mixpass.kernels.interface import Backend, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import Layout

_once: Any = functools.cache  # a backend is a module, and so hashable, which its protocol does not say


def _no_pages(layout: Layout, page_size: int, device: torch.device) -> PagedKeys:
    return PagedKeys(layout.allocate(1, device), layout, torch.empty(0, 1, dtype=torch.int32, device=device), page_size)


@_once
def attention(
    kernels: Backend,
    layout: Layout,
    page_size: int,
    heads: int,
    dtype: torch.dtype,
    device: torch.device,
    sparse: bool,
    expanded: tuple[int, int] | None,
) -> None:
    """`expanded` gives the widths of a head's own keys and values, if it has any."""
    paged, empty = _no_pages(layout, page_size, device), functools.partial(torch.empty, 0, dtype=dtype, device=device)
    none = paged.page_table[:, 0]
    rows = Rows(none.new_zeros(1), none, 0, 0, indices=paged.page_table if sparse else None)
    latent, rope = kernels.read_cache(paged.cache, layout, none).split([layout.rank, layout.rope], dim=1)
    query, query_rope = empty(heads, layout.rank), empty(heads, layout.rope)
    kernels.write_cache(paged.cache, layout, query[:, 0], query_rope[:, 0], none)
    kernels.decode(query, query_rope, paged, rows, 1.0)
    kernels.prefill(query, query_rope, WorkspaceKeys(latent[:, None], rope, None, none), rows, 1.0)
    if expanded:
        keys, values = (empty(heads, width) for width in expanded)
        kernels.prefill(keys, query_rope, WorkspaceKeys(keys, rope.to(dtype), values, none), rows, 1.0)


@_once
def indexer(
    kernels: Backend,
    layout: Layout,
    page_size: int,
    heads: int,
    dtype: torch.dtype,
    key_dtype: torch.dtype,
    device: torch.device,
) -> None:
    paged, query = _no_pages(layout, page_size, device), torch.empty(0, heads, layout.rank, dtype=dtype, device=device)
    none = paged.page_table[:, 0]
    keys = query[:, 0].to(key_dtype)
    kernels.write_cache(paged.cache, layout, keys, keys[:, :0], none)
    kernels.index_scores(query, query[..., 0].float(), paged, none, none, 0)
