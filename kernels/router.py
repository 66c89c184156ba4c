"""An MoE router, from its logits to each token's experts and their weights, and its reference implementation."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_EXPERTS, MAX_TOP_K = 1024, 32  # One warp holds a token's scores, and picks its experts in an unrolled loop.


@dataclass(frozen=True)
class Router:
    """Experts are ranked by score plus bias. Of equal ones the first wins, and NaN beats every number."""

    top_k: int
    scoring: str = "none"  # or "sigmoid" or "softmax", of the logits
    groups: int = 1
    top_groups: int = 1
    per_group: int = 1  # A group is ranked by the sum of its best one or two experts.
    excluded: float = 0.0  # what the experts of the other groups are ranked by
    weighs_by_rank: bool = False  # whether a weight is the value that was ranked, and not the plain score
    epsilon: float | None = None  # If given, the weights are divided by their sum plus this.
    scale: float = 1.0


def _top(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def choose_experts(logits: Tensor, bias: Tensor | None, router: Router, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights and the ids [T, top-k], best first, from logits [T, experts]. It computes in fp32."""
    scores = logits.float()
    if router.scoring != "none":
        scores = scores.sigmoid() if router.scoring == "sigmoid" else scores.softmax(1)
    ranked = scores if bias is None else scores + bias.float()
    grouped = ranked.unflatten(1, (router.groups, -1))
    best = _top(grouped.topk(router.per_group).values.sum(2), router.top_groups)
    kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
    ranked = grouped.where(kept[..., None], router.excluded).flatten(1)
    ids = _top(ranked, router.top_k).contiguous()
    weights = (ranked if router.weighs_by_rank else scores).gather(1, ids)
    if router.epsilon is not None:
        weights = weights / (weights.sum(1, keepdim=True) + router.epsilon)
    return (weights * router.scale).to(dtype), ids
