"""Keeps a CPU step's activations in memory that the process already has."""

import torch

LARGEST_ADAPTIVE_BLOCK = (32 << 20) - (64 << 10)  # glibc adapts to blocks of up to 32 MiB, with their headers


def keep_freed_memory() -> None:
    """Frees one large block, which is never touched, so that malloc keeps up to 64 MiB from layer to layer.

    glibc gives memory back once twice the largest block that was ever freed lies unused. A layer's activations are
    often more than that, and faulting them in again took a quarter of a prefill. Unlike `mallopt`, this overrides no
    setting of the user's.
    """
    torch.empty(LARGEST_ADAPTIVE_BLOCK, dtype=torch.uint8, device="cpu")
