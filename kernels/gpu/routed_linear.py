"""The experts' matmuls as one launch, over rows grouped by expert. The weights are read where they lie."""

from torch import Tensor

from mixpass.kernels.gpu.group_rows import group_rows
from mixpass.kernels.gpu.linear import matmul
from mixpass.kernels.weights import Weight


def routed_linear(x: Tensor, weight: Weight, experts: Tensor) -> Tensor:
    """A row whose expert does not exist gives NaN: raising would synchronize with the device."""
    return matmul(x, weight, None, group_rows(experts, weight.shape[0]))
