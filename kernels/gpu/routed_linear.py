"""The experts' matmuls as one launch, over rows grouped by expert. The weights are read where they lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixpass.kernels.gpu.group_rows import group_rows
from mixpass.kernels.gpu.linear import matmul
from mixpass.kernels.weights import Packed, Weight, WeightFormat


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    """A row whose expert does not exist gives NaN: raising would synchronize with the device."""
    return matmul(x, weight, None, group_rows(experts, weight.shape[0]))


def routed_fp8_linear(
    x: Tensor, weight: Tensor, experts: Tensor, scales: Tensor, block: Sequence[int], parts: int
) -> Tensor:
    """`routed_linear` on e4m3 weights, whose `scales` are [experts, blocks down, blocks across]."""
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"need e4m3 weights, not {weight.dtype}")
    form = WeightFormat("e4m3", (block[0], block[1]), scales.dtype, parts)
    return routed_linear(x, Packed(weight, scales, form), experts)
