"""An MoE router in one launch. A warp keeps one token's scores in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixpass.kernels.gpu.launch import launch
from mixpass.kernels.gpu.numerics import cast, upcast
from mixpass.kernels.gpu.settings import ROUTER
from mixpass.kernels.router import Router

ABSENT = tl.constexpr(-(2**63))  # a key below that of any value


@triton.constexpr_function
def _lanes(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())


@triton.jit
def _keys(values: tl.tensor, numbers: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Distinct integers in the order of the ranking, so that one maximum finds both a value and its place."""
    bits = values.to(tl.int32, bitcast=True)
    order = tl.where(values != values, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF))
    return tl.where(present, order.to(tl.int64) << 32 | (0xFFFF - numbers).to(tl.int64), ABSENT)


@triton.jit
def _kept_groups(ranked: tl.tensor, keys: tl.tensor, router: tl.constexpr) -> tl.tensor:
    numbers = tl.arange(0, ranked.shape[0])
    summed = keys == tl.max(keys, axis=1)[:, None]
    if router.per_group == 2:
        summed = keys >= tl.max(tl.where(summed, ABSENT, keys), axis=1)[:, None]
    group_keys = _keys(tl.sum(tl.where(summed, ranked, 0.0), axis=1), numbers, numbers < router.groups)
    return tl.sum((group_keys[None, :] > group_keys[:, None]).to(tl.int32), axis=1) < router.top_groups


@triton.jit(do_not_specialize=["logits", "bias"])
def router_kernel(
    weights: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.constexpr,
    router: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    size: tl.constexpr = experts // router.groups
    top_k: tl.constexpr = router.top_k
    group, member = tl.arange(0, _lanes(router.groups))[:, None], tl.arange(0, _lanes(size))[None, :]
    numbers, present = group * size + member, (group < router.groups) & (member < size)
    scores = upcast(tl.load(logits + token * experts + numbers, present, other=0.0))
    if router.scoring == "sigmoid":
        scores = tl.sigmoid(scores)
    elif router.scoring == "softmax":
        scores = tl.where(present, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranked = scores
    if bias is not None:
        ranked += upcast(tl.load(bias + numbers, present, other=0.0))
    if router.top_groups < router.groups:
        kept = _kept_groups(ranked, _keys(ranked, numbers, present), router)
        ranked = tl.where(kept[:, None], ranked, router.excluded)
    if router.weighs_by_rank:
        scores = ranked
    keys, choices = _keys(ranked, numbers, present), tl.arange(0, _lanes(top_k))
    chosen, shares = tl.full(choices.shape, 0, tl.int64), tl.full(choices.shape, 0, tl.float32)
    for choice in tl.static_range(top_k):
        best = tl.max(keys)
        chosen = tl.where(choices == choice, 0xFFFF - (best & 0xFFFF), chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(keys == best, scores, 0.0)), shares)
        keys = tl.where(keys == best, ABSENT, keys)
    if router.epsilon is not None:
        shares /= tl.sum(shares) + router.epsilon
    places, wanted = token * top_k + choices, choices < top_k
    tl.store(weights + places, cast(shares * router.scale, weights.dtype.element_ty), wanted)
    tl.store(ids + places, chosen, wanted)


def choose_experts(logits: Tensor, bias: Tensor | None, router: Router, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `kernels.router.choose_experts`."""
    tokens, experts = logits.shape
    if experts % router.groups or router.top_k > experts or (bias is not None and bias.shape != (experts,)):
        raise ValueError(f"logits {list(logits.shape)} do not fit the bias or {router}")
    weights, ids = (logits.new_empty(tokens, router.top_k, dtype=each) for each in (dtype, torch.int64))
    bias = None if bias is None else bias.contiguous()
    launch(router_kernel, (tokens,), ROUTER, weights, ids, logits.contiguous(), bias, experts, router)
    return weights, ids
