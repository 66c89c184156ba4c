"""An MoE router as one op, for the Triton backend."""

from typing import Any

import torch
from torch import Tensor

from mixpass.kernels.router import Router
from mixpass.ops import warm_up
from mixpass.ops.backends import load_backend
from mixpass.ops.library import define


def _fake(logits: Tensor, bias: Tensor | None, dtype: torch.dtype, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


@define(_fake)
def choose_experts(
    logits: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    per_group: int,
    excluded: float,
    weighs_by_rank: bool,
    epsilon: float | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Each token's routing weights in `dtype`, and its expert ids. The arguments from `top_k` on are a `Router`."""
    kernels: Any = load_backend("triton")
    router = Router(top_k, scoring, groups, top_groups, per_group, excluded, weighs_by_rank, epsilon, scale)
    if logits.is_cuda:
        types = logits.dtype, None if bias is None else bias.dtype, dtype
        warm_up.router(kernels, router, logits.shape[1], types, logits.device)
    return kernels.choose_experts(logits, bias, router, dtype)
