"""Matmuls with weights in any format. A weight is its stored tensor, its scales if any, and `str(WeightFormat)`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mixpass.errors import MixpassError
from mixpass.kernels.cpu.recording import in_every_step
from mixpass.kernels.interface import ACTIVATIONS, dense_shapes
from mixpass.kernels.weights import Packed, Weight
from mixpass.ops import warm_up
from mixpass.ops.backends import load_backend
from mixpass.ops.library import define, rows_dense
from mixpass.ops.offloaded import Offloaded, OffloadedLayer, described, find

PICKS_AT_ONCE = 1024


def _weight(stored: Tensor, scales: Tensor | None, form: str) -> Any:
    return stored if scales is None else described(stored, scales, form)


def _dequantize_fake(codes: Tensor, scales: Tensor, form: str, dtype: torch.dtype, backend: str) -> Tensor:
    return codes.new_empty(described(codes, scales, form).shape, dtype=dtype)


def _routed_fake(x: Tensor, weight: Tensor, scales: Tensor | None, form: str, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], _weight(weight, scales, form).shape[1])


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
    operands = list(map(_weight, weights, scales, formats.split(",")))
    if x.is_cuda:
        warm_up.linears(load_backend(backend), x, operands, biases)
    return load_backend(backend).linears(rows_dense(x), operands, biases)


def _routed(x: Tensor, weight: Weight, experts: Tensor, idle: Tensor | None, backend: str) -> Tensor:
    kernel, (count, outputs, _) = load_backend(backend).routed_linear, weight.shape
    if x.is_cuda:
        warm_up.matmul(load_backend(backend), x, weight)
    if idle is None:
        return kernel(rows_dense(x), weight, experts.contiguous())
    if backend.startswith("triton"):  # It skips an expert that does not exist. Listing the rows would synchronize.
        return kernel(rows_dense(x), weight, experts.masked_fill(idle, count)).masked_fill_(idle[:, None], 0)
    out, rows = x.new_zeros(len(x), outputs), idle.logical_not().nonzero()[:, 0]
    return out.index_copy_(0, rows, kernel(rows_dense(x[rows]), weight, experts[rows])) if len(rows) else out


def _fused(
    x: Tensor, ids: Tensor, routing: Tensor, weights: Sequence[Weight], gating: tuple[str, float], backend: str
) -> Tensor:
    kernels, (gate_up, down) = load_backend(backend), weights
    if x.is_cuda:
        warm_up.experts(kernels, x, ids.shape[1], gate_up, down, gating)
    return kernels.fused_experts(rows_dense(x), ids.contiguous(), routing.float().contiguous(), gate_up, down, *gating)


def _beside(layer: OffloadedLayer, x: Tensor, backend: str) -> tuple[Tensor, str]:
    """x on the device of the layer's cache, and the backend for that device."""
    device, plain = layer.cache.device, [each.dtype for each in layer.cache.weights if isinstance(each, Tensor)]
    if plain and x.dtype != plain[0] and (x.dtype, backend) != (torch.float32, "cpu"):
        raise MixpassError(f"offloaded experts stay in {plain[0]}, and got {x.dtype}: give the dtype to mixpass.load")
    return x.to(device), backend.replace("triton", "cpu") if x.is_cuda and device.type == "cpu" else backend


def _by_batches(
    layer: OffloadedLayer, ids: Tensor, outputs: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Fills row `p` of `outputs` with `compute(picks, their slots)`, once the expert `ids[p]` is in the cache."""
    with layer.cache.lock:
        for batch in filter(None, layer.cache.batches(layer, _wanted(ids))):
            slots = _slots(batch, ids).to(outputs.device)
            picks = (slots >= 0).nonzero()[:, 0]
            outputs[picks] = compute(picks, slots[picks])
    return outputs


def _wanted(ids: Tensor) -> list[int]:
    return sorted(set(ids.flatten().tolist()) - {-1})


def _slots(batch: dict[int, int], ids: Tensor) -> Tensor:
    return ids.new_tensor([batch.get(each, -1) for each in ids.flatten().tolist()]).view(ids.shape)


def _routed_offloaded(x: Tensor, weight: Offloaded, experts: Tensor, idle: Tensor | None, backend: str) -> Tensor:
    layer, place = find(weight)
    (near, backend), cached = _beside(layer, x, backend), layer.cache.weights[place]
    ids, out = experts if idle is None else experts.masked_fill(idle, -1), near.new_zeros(len(x), weight.shape[1])
    return _by_batches(
        layer, layer.picked(ids), out, lambda picks, slots: _routed(near[picks], cached, slots, None, backend)
    ).to(x.device)


def _sum_picks(results: Tensor, used: Tensor, routing: Tensor, backend: str) -> Tensor:
    """Sums each token's results [T, K, hidden] in the kernel's own order and rounding, which torch cannot copy.

    The kernel takes each result for an expert of width 1 whose gate and up give 1, and whose down is that result.
    """
    ids = torch.arange(used.numel(), device=used.device).view(used.shape).where(used, -1)
    down = results.view(used.numel(), -1, 1)
    x, gate_up = results.new_zeros(len(ids), down.shape[1]), results.new_zeros(2, down.shape[1])
    x[:, 0] = gate_up[:, 0] = 1
    weights = gate_up.expand(len(down), -1, -1), down
    return load_backend(backend).fused_experts(x, ids, routing.float().contiguous(), *weights, "relu", torch.inf)


def _fused_offloaded(
    x: Tensor, ids: Tensor, routing: Tensor, weights: Sequence[Offloaded], gating: tuple[str, float], backend: str
) -> Tensor:
    """Each expert meets the same rows as it would in memory, so the result has the same bits."""
    (layer, first), (_, second) = map(find, weights)
    cache, (near, backend), top_k = layer.cache, _beside(layer, x, backend), ids.shape[1]
    ids, routing, cached = layer.picked(ids), routing.to(near.device), (cache.weights[first], cache.weights[second])
    if len(wanted := _wanted(ids)) <= cache.slots:
        with cache.lock:
            (batch,) = cache.batches(layer, wanted)
            return _fused(near, _slots(batch, ids).to(near.device), routing, cached, gating, backend).to(x.device)

    def unweighted(picks: Tensor, slots: Tensor) -> Tensor:
        return _fused(near[picks // top_k], slots[:, None], routing.new_ones(len(picks), 1), cached, gating, backend)

    results = _by_batches(layer, ids.flatten(), near.new_zeros(ids.numel(), x.shape[1]), unweighted)
    whole = results.view(*ids.shape, -1), (ids >= 0).to(near.device), routing
    pieces = zip(*(each.split(max(1, PICKS_AT_ONCE // top_k)) for each in whole), strict=True)
    return torch.cat([_sum_picks(own, used, shares, backend) for own, used, shares in pieces]).to(x.device)


@define(_routed_fake)
def routed_matmul(
    x: Tensor, weight: Tensor, scales: Tensor | None, form: str, experts: Tensor, idle: Tensor | None, backend: str
) -> Tensor:
    """Row `t` of x [T, in] times expert `experts[t]` of weight [E, out, in]. `idle` rows are zeros, at no cost."""
    if isinstance(operand := _weight(weight, scales, form), Offloaded):
        return in_every_step(_routed_offloaded, x, operand, experts, idle, backend)
    return _routed(x, operand, experts, idle, backend)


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
    if isinstance(weights[0], Offloaded):
        return in_every_step(_fused_offloaded, x, ids, routing, weights, (activation, limit), backend)
    return _fused(x, ids, routing, weights, (activation, limit), backend)


@define(_dequantize_fake)
def dequantize(codes: Tensor, scales: Tensor, form: str, dtype: torch.dtype, backend: str) -> Tensor:
    """The plain weight. In a graph, `route_linears` folds it into the matmuls that read it."""
    if isinstance(weight := described(codes, scales, form), Packed):
        return load_backend(backend).dequantize(weight, dtype)
    layer, place = find(weight)
    cached, device = layer.cache.weights[place], layer.cache.device
    kernels = load_backend(backend if device == codes.device else backend.replace("triton", "cpu"))

    def plain(_: Tensor, slots: Tensor) -> Tensor:
        if isinstance(cached, Tensor):
            return cached[slots].to(dtype)
        return kernels.dequantize(Packed(cached.codes[slots], cached.scales[slots], cached.format), dtype)

    out = torch.empty(scales.numel(), *weight.shape[-2:], dtype=dtype, device=device)
    return _by_batches(layer, scales.flatten().cpu(), out, plain).view(weight.shape).to(codes.device)
