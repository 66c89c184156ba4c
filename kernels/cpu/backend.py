"""The native CPU backend. `interface.Backend` has the shapes; the C++ checks them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.kernels.cpu.build import load
from mixpass.kernels.interface import ACTIVATIONS, PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import CompactLayout, Layout
from mixpass.kernels.reference import ends_inside_a_tile
from mixpass.kernels.weights import CODES, PLAIN, SCALE_DTYPES, Packed, Weight, WeightFormat

# With AMX, torch's matmul has a higher peak than any vector code.
FAST_BF16_MATMUL = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["amx_tile"]
LARGE_LINEAR_ROWS = 32


def _sizes(layout: Layout) -> tuple[int, ...]:
    sizes = layout.rank, layout.rope, layout.latents
    return (*sizes, layout.tail, layout.page_size) if isinstance(layout, CompactLayout) else sizes


def _listed(rows: Rows) -> tuple[object, ...]:
    return rows.query_starts, rows.lengths, rows.window, rows.indices


def _paged(keys: PagedKeys) -> tuple[object, ...]:
    return keys.cache, _sizes(keys.layout), keys.layout.dtype, keys.page_table, keys.page_size


def _op(name: str, invariant: bool) -> Any:
    usual = getattr(load(), name)
    return usual.overloadpacket.invariant if invariant else usual


def write_cache(cache: Tensor, layout: Layout, latent: Tensor, rope: Tensor, slots: Tensor) -> None:
    load().write_cache(cache, _sizes(layout), layout.dtype, latent, rope, slots)


def read_cache(cache: Tensor, layout: Layout, slots: Tensor) -> Tensor:
    return load().read_cache(cache, _sizes(layout), layout.dtype, slots)


def decode(
    query: Tensor,
    query_rope: Tensor,
    keys: PagedKeys,
    rows: Rows,
    scale: float,
    softcap: float = 0.0,
    *,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    return _op("decode", invariant)(query, query_rope, *_paged(keys), *_listed(rows), scale, softcap)


def prefill(
    query: Tensor, query_rope: Tensor, keys: WorkspaceKeys, rows: Rows, scale: float, softcap: float = 0.0
) -> tuple[Tensor, Tensor]:
    held = keys.keys, keys.rope, keys.values, keys.starts
    return load().prefill(query, query_rope, *held, *_listed(rows), scale, softcap)


def index_scores(
    query: Tensor, weights: Tensor, keys: PagedKeys, requests: Tensor, counts: Tensor, width: int
) -> Tensor:
    return load().index_scores(query, weights, *_paged(keys), requests, counts, width)


def _suits_amx(x: Tensor) -> bool:
    large = FAST_BF16_MATMUL and x.dtype == torch.bfloat16 and x.ndim == 2 and x.shape[0] >= LARGE_LINEAR_ROWS
    return large and not ends_inside_a_tile(x)


@functools.cache
def format_numbers(form: WeightFormat) -> tuple[int, ...]:
    """As ops.cpp takes a format."""
    code = list(CODES).index(form.codes) if form.codes else 0
    return code, SCALE_DTYPES.index(form.scale_dtype), *form.block, form.parts


def _parts(weight: Weight) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
    if isinstance(weight, Packed):
        return weight.codes, weight.scales, format_numbers(weight.format)
    return weight, None, format_numbers(PLAIN)


def linears(
    x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None], *, invariant: bool = False
) -> list[Tensor]:
    """It lays x out and wakes its threads once for all weights of a kind."""
    stored, scales, formats = zip(*map(_parts, weights), strict=True) if weights else ((), (), ())
    if not invariant and _suits_amx(x) and all(each is None for each in scales):
        return [F.linear(x, weight, bias) for weight, bias in zip(stored, biases, strict=True)]
    return _op("linears", invariant)(x, stored, scales, sum(formats, ()), biases)


def head_linear(x: Tensor, weight: Tensor, *, invariant: bool = False) -> Tensor:
    return _op("head_linear", invariant)(x, weight)


def routed_linear(x: Tensor, weight: Weight, experts: Tensor, *, invariant: bool = False) -> Tensor:
    return _op("routed_linear", invariant)(x, *_parts(weight), experts)


def fused_experts(
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    gate_up: Weight,
    down: Weight,
    activation: str,
    limit: float,
    *,
    invariant: bool = False,
) -> Tensor:
    weights = *_parts(gate_up), *_parts(down)
    return _op("fused_experts", invariant)(x, ids, routing, *weights, list(ACTIVATIONS).index(activation), limit)


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    codes, scales = (each[None] if each.ndim == 2 else each for each in (weight.codes, weight.scales))
    return load().dequantize(codes, scales, format_numbers(weight.format), weight.shape[-1], dtype).view(weight.shape)


def quantize(weight: Tensor, form: WeightFormat) -> Packed:
    """As `reference.quantize`."""
    return Packed(*load().quantize(weight, 8 // form.per_byte, form.scale_dtype), form)


def checksum(words: Tensor) -> Tensor:
    return load().checksum(words)
