"""The Triton backend's batch-invariant form: one tile for any number of rows, no split sums, and no cuBLAS."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mixpass.kernels.gpu import backend
from mixpass.kernels.gpu.group_rows import group_rows
from mixpass.kernels.gpu.linear import matmuls
from mixpass.kernels.interface import PagedKeys, Rows
from mixpass.kernels.invariant import windows_apart
from mixpass.kernels.weights import Weight

write_cache, index_scores, dequantize = backend.write_cache, backend.index_scores, backend.dequantize
read_cache, prefill = backend.read_cache, backend.prefill  # for the warm-up's checks
fused_experts = partial(backend.fused_experts, invariant=True)


def decode(
    query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, scale: float, softcap: float = 0.0
) -> tuple[Tensor, Tensor]:
    return backend.decode(query, query_rope, *windows_apart(keys, rows, len(query)), scale, softcap, invariant=True)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return [matmuls(x, [weight], [bias], invariant=True)[0] for weight, bias in zip(weights, biases, strict=True)]


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    return matmuls(x, [weight], [None], group_rows(experts, weight.shape[0], strays=True), invariant=True)[0]


def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Each head is an expert, to which one row of every token goes."""
    tokens, heads, _ = x.shape
    experts = torch.arange(heads, device=x.device).repeat(tokens)
    return routed_linear(x.contiguous().flatten(0, 1), weight, experts).unflatten(0, (tokens, heads))
