"""The CPU backend's batch-invariant form. The kernels that it takes as they are have one order of summation anyway."""

from functools import partial

from torch import Tensor

from mixpass.kernels.cpu import backend
from mixpass.kernels.interface import PagedKeys, Rows
from mixpass.kernels.invariant import windows_apart

write_cache, index_scores, dequantize = backend.write_cache, backend.index_scores, backend.dequantize
linears = partial(backend.linears, invariant=True)
head_linear = partial(backend.head_linear, invariant=True)
routed_linear = partial(backend.routed_linear, invariant=True)
fused_experts = partial(backend.fused_experts, invariant=True)


def decode(query: Tensor, query_rope: Tensor, keys: PagedKeys, rows: Rows, *scoring: float) -> tuple[Tensor, Tensor]:
    return backend.decode(query, query_rope, *windows_apart(keys, rows, len(query)), *scoring, invariant=True)
