"""Block-wise FP8 weights, as transformers' fine-grained FP8 modules hold them and as DeepSeek's checkpoints ship."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, FP8Experts, FP8Linear
from transformers.integrations.moe import batched_mm_experts_forward

from mixpass.backends import load_backend
from mixpass.errors import UnsupportedModelError
from mixpass.ops import define, routed_linear, rows_dense


def dequantize(weight: Tensor, scales: Tensor, block: Sequence[int], dtype: torch.dtype) -> Tensor:
    """weight [out, in] has one of `scales` for each block. The last blocks may be cut short."""
    for dim, extent in enumerate(block):
        scales = scales.float().repeat_interleave(extent, dim).narrow(dim, 0, weight.shape[dim])
    return (weight.float() * scales).to(dtype)


def _expert(weight: Tensor, scales: Tensor, block: Sequence[int], parts: int, dtype: torch.dtype) -> Tensor:
    """Gate and up projections are `parts` of one weight, and each begins a new block."""
    pairs = zip(weight.chunk(parts), scales.chunk(parts), strict=True)
    return torch.cat([dequantize(part, own, block, dtype) for part, own in pairs])


@define(lambda weight, _, __, ___, dtype: weight.new_empty(weight.shape, dtype=dtype))
def dequantize_experts(weight: Tensor, scales: Tensor, block: Sequence[int], parts: int, dtype: torch.dtype) -> Tensor:
    """weight [experts, out, in]. The compiler replaces it, and the product, with `routed_fp8_linear`."""
    return torch.stack([_expert(one, own, block, parts, dtype) for one, own in zip(weight, scales, strict=True)])


@define(lambda x, _, weight, *__: x.new_empty(x.shape[0], weight.shape[1]))
def routed_fp8_linear(
    x: Tensor, experts: Tensor, weight: Tensor, scales: Tensor, block: Sequence[int], parts: int, backend: str
) -> Tensor:
    """`routed_linear` that dequantises only the experts in use."""
    if backend == "triton":  # to list them would take a wait for the device
        kernels: Any = load_backend(backend)
        return kernels.routed_fp8_linear(rows_dense(x), weight, experts.contiguous(), scales, block, parts)
    used, renumbered = experts.unique(return_inverse=True)
    weights = torch.stack([_expert(weight[at], scales[at], block, parts, x.dtype) for at in used.tolist()])
    return routed_linear(x, weights, renumbered, backend)


def _dequantized(module: Any, name: str, dtype: torch.dtype) -> Tensor:
    weight, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if not weight.is_floating_point():
        raise UnsupportedModelError("its weights are FP4; load it with FineGrainedFP8Config(dequantize=True)")
    if weight.ndim == 2:
        return dequantize(weight, scales, module.block_size or (), dtype)
    parts = 2 if name == "gate_up_proj" else 1
    block = module.block_size or (weight.shape[1] // parts, weight.shape[2])
    if scales.shape[1] != parts * -(weight.shape[1] // parts // -block[0]):
        parts = 1
    return dequantize_experts(weight, scales, block, parts, dtype)


@dataclass(frozen=True)
class _PlainForward:
    """Equal for all modules, so that like layers stay alike."""

    module: Any = field(compare=False)

    def __call__(self, x: Tensor, *routing: Tensor) -> Tensor:
        twin = copy.copy(self.module)
        twin._parameters = twin._parameters | {name: _dequantized(twin, name, x.dtype) for name in _fp8_weights(twin)}
        return batched_mm_experts_forward(twin, x, *routing) if routing else type(twin).forward(twin, x)


def _fp8_weights(module: nn.Module) -> list[str]:
    held = module._parameters if isinstance(module, FP8Linear | FP8Experts) else {}
    return [name for name, w in held.items() if f"{name}_scale_inv" in held and w is not None and w.itemsize == 1]


def dequantize_in_forward(model: nn.Module) -> None:
    """Makes the FP8 modules of a borrowed model use plain tensor operations: their own kernels cannot be traced."""
    for module in model.modules():
        if _fp8_weights(module):
            module.forward = _PlainForward(module)


@contextmanager
def true_block_sizes() -> Iterator[None]:
    """Around `from_pretrained`, where it dequantises a checkpoint, as it does with no GPU that has FP8.

    transformers divides a weight's size by the number of its scales to get the block's. If the last block is cut
    short, that fails, or gives wrong weights. Here the weight is padded to whole blocks first.
    """
    theirs = Fp8Dequantize._dequantize_one

    def padded(self: Any, weight: Tensor, scales: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        height, width = self.hf_quantizer.quantization_config.weight_block_size or (1, 1)
        rows, columns = weight.shape[-2:]
        if weight.dtype != torch.float8_e4m3fn or scales.shape[-2:] != (-(rows // -height), -(columns // -width)):
            return theirs(self, weight, scales, *args, **kwargs)
        whole = F.pad(weight.view(torch.uint8), (0, -columns % width, 0, -rows % height)).view(weight.dtype)
        return theirs(self, whole, scales, *args, **kwargs)[..., :rows, :columns].contiguous()

    with mock.patch.object(Fp8Dequantize, "_dequantize_one", padded):
        yield
