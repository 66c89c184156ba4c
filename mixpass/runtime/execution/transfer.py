"""Sends many small arrays of integers to the device in one asynchronous copy."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mixpass.ops.addressing import Ints

ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned
DTYPES = {4: torch.int32, 8: torch.int64}


def _starts(arrays: Sequence[Ints]) -> list[int]:
    return [0, *itertools.accumulate(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]


def packed(arrays: Sequence[Ints], device: torch.device) -> Tensor:
    """The arrays' bytes, in host memory that `device` can read by itself."""
    starts = _starts(arrays)
    host = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    memory = host.numpy()
    for array, start in zip(arrays, starts, strict=False):
        memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return host


def unpacked(buffer: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    """Views of `packed(arrays)`, or of a copy of it."""
    return [
        buffer[start : start + array.nbytes].view(DTYPES[array.itemsize]).view(array.shape)
        for array, start in zip(arrays, _starts(arrays), strict=False)
    ]


def in_one_copy(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    if device.type == "cpu" or not arrays:
        return list(map(torch.from_numpy, arrays))
    return unpacked(packed(arrays, device).to(device, non_blocking=True), arrays)
