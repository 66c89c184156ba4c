"""Matmuls with weights in any format. A weight is its stored tensor, its scales if any, and `str(WeightFormat)`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mixpass.kernels.interface import ACTIVATIONS, dense_shapes, routed_shape
from mixpass.kernels.weights import Packed, Weight, WeightFormat
from mixpass.ops import warm_up
from mixpass.ops.backends import load_backend
from mixpass.ops.library import define, rows_dense


def _weight(stored: Tensor, scales: Tensor | None, form: str) -> Weight:
    return stored if scales is None else Packed(stored, scales, WeightFormat.parse(form))


def _dequantize_fake(codes: Tensor, scales: Tensor, form: str, dtype: torch.dtype, backend: str) -> Tensor:
    return codes.new_empty(_weight(codes, scales, form).shape, dtype=dtype)


@define(dense_shapes)
def dense_matmul(
    x: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    formats: str,
    biases: Sequence[Tensor | None],
    backend: str,
) -> list[Tensor]:
    """x [T, in] times each weight [out, in], plus its bias [out]. Commas separate the `formats`."""
    described = list(map(_weight, weights, scales, formats.split(",")))
    if x.is_cuda:
        for weight, bias in zip(described, biases, strict=True):
            warm_up.matmul(load_backend(backend), x, weight, bias)
    return load_backend(backend).linears(rows_dense(x), described, biases)


@define(routed_shape)
def routed_matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, form: str, experts: Tensor, idle: Tensor | None, backend: str
) -> Tensor:
    """Row `t` of x [T, in] times expert `experts[t]` of weight [E, out, in]. `idle` rows are zeros, at no cost."""
    kernel, described = load_backend(backend).routed_linear, _weight(weight, scales, form)
    if x.is_cuda:
        warm_up.matmul(load_backend(backend), x, described)
    if idle is None:
        return kernel(rows_dense(x), described, experts.contiguous())
    if backend == "triton":  # Its kernel skips an expert that does not exist. Listing the rows would synchronize.
        return kernel(rows_dense(x), described, experts.masked_fill(idle, len(weight))).masked_fill_(idle[:, None], 0)
    out, rows = x.new_zeros(len(x), weight.shape[1]), idle.logical_not().nonzero()[:, 0]
    return out.index_copy_(0, rows, kernel(rows_dense(x[rows]), described, experts[rows])) if len(rows) else out


@define(lambda x, *_: x.new_empty(x.shape))
def fused_experts(
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    gate_up_format: str,
    down: Tensor,
    down_scales: Tensor | None,
    down_format: str,
    activation: str,
    limit: float,
    backend: str,
) -> Tensor:
    """An MoE block, as `Backend.fused_experts` defines it. `routing` may have any float dtype."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    weights = (
        _weight(rows_dense(gate_up), gate_up_scales, gate_up_format),
        _weight(rows_dense(down), down_scales, down_format),
    )
    kernels = load_backend(backend)
    if x.is_cuda:
        warm_up.experts(kernels, x, ids.shape[1], *weights, (activation, limit))
    return kernels.fused_experts(
        rows_dense(x), ids.contiguous(), routing.float().contiguous(), *weights, activation, limit
    )


@define(_dequantize_fake)
def dequantize(codes: Tensor, scales: Tensor, form: str, dtype: torch.dtype, backend: str) -> Tensor:
    """The plain weight. In a graph, `route_linears` folds it into the matmuls that read it."""
    return load_backend(backend).dequantize(Packed(codes, scales, WeightFormat.parse(form)), dtype)
