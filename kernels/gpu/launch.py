"""The host's side of a launch."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from mixpass.kernels.gpu.numerics import INTERPRETED
from mixpass.kernels.gpu.settings import GPU, H100, LaunchSettings


@cache
def gpu_of(device: torch.device) -> GPU:
    if INTERPRETED:
        return H100
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the last field
    return GPU(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


class Strided(NamedTuple):
    """A tensor [rows, width] or [rows, heads, width] as one kernel argument."""

    data: Any
    row_stride: Any
    head_stride: Any


def strided(tensor: Tensor, *shape: int) -> Strided:
    """Checks the shape, and copies a tensor whose address or strides are no multiples of 16. At real sizes they are.

    Triton needs that for 128-bit loads, and would compile again whenever a new batch changed it.
    """
    if tensor.shape != shape:
        raise ValueError(f"a tensor has shape {list(tensor.shape)}, where the other arguments call for {list(shape)}")
    if tensor.dim() == 2:
        tensor = tensor[:, None]
    rows, heads, width = tensor.shape
    row_stride, head_stride = tensor.stride(0) if rows > 1 else 0, tensor.stride(1) if heads > 1 else 0
    if not width:
        return Strided(tensor.new_empty(1), 0, 0)
    if (tensor.data_ptr() | row_stride | head_stride) % 16 or tensor.stride(2) != 1:
        tensor = tensor.new_empty(rows, heads, width + -width % 16)[..., :width].copy_(tensor)
        row_stride, head_stride = tensor.stride()[:2]
    return Strided(tensor, row_stride, head_stride)


def launch(
    kernel: triton.JITFunction, grid: tuple[int, ...], settings: LaunchSettings, out: Any, *arguments: Any
) -> None:
    """Every kernel takes the tensor or the tensors that it writes first, and its settings last."""
    # Without a stated limit, ptxas may settle on fewer registers and spill.
    options = {"num_warps": settings.warps, "num_stages": settings.stages, "maxnreg": 255}
    with torch.cuda.device_of(out if isinstance(out, Tensor) else out[0]):
        kernel[grid](out, *arguments, settings, enable_fp_fusion=settings.fused, **options)
