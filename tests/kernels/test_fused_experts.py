"""The MoE block on every backend and in every format, against its definition in fp64."""

import dataclasses
import math

import pytest
import torch

from mixpass.kernels import reference, tolerances
from mixpass.kernels.interface import ACTIVATIONS
from mixpass.kernels.weights import Packed
from tests.kernels.cases import BF16, F16, F32, embedded
from tests.kernels.packed import FORMATS, moved, random_packed


def block(dtype, form=None, tokens=5, top_k=2, experts=3, hidden=96, intermediate=32):
    """x, ids, routing, gate_up and down."""

    def weight(outputs, inputs, form):
        plain = torch.randn(experts, outputs, inputs) / inputs**0.5
        return random_packed(form, experts, outputs, inputs) if form else plain.to(dtype)

    ids = (torch.rand(tokens, top_k) ** 2 * experts).long()  # crowded at one end, and a token may pick one twice
    weights = (
        weight(2 * intermediate, hidden, form),
        weight(hidden, intermediate, form and dataclasses.replace(form, parts=1)),
    )
    return embedded(torch.randn(tokens, hidden).to(dtype)), ids, torch.randn(tokens, top_k), *weights


def run(backend, device, operands, activation="silu", limit=math.inf):
    return backend.fused_experts(*(moved(each, device) for each in operands), activation, limit).cpu()


def check(backend, device, operands, activation="silu", limit=math.inf):
    """In half precision the CPU's kernels round the activations that meet a 4-bit weight to 8 bits."""
    out, (x, ids, routing, *weights) = run(backend, device, operands, activation, limit), operands
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    packed = [each for each in weights if isinstance(each, Packed)]
    in_bytes = ".cpu." in backend.__name__ and x.itemsize == 2 and any(each.format.per_byte == 2 for each in packed)
    plain = (reference.dequantize(each, F32) if isinstance(each, Packed) else each for each in weights)
    assert tolerances.experts_error(out, x, ids, routing, *plain, activation, limit, slack=0.04 * in_bytes) <= 1


@pytest.mark.parametrize("form", [None, *FORMATS], ids=str)
@pytest.mark.parametrize(("dtype", "tokens"), [(F32, 3), (BF16, 1), (BF16, 17), (F16, 4)])
def test_every_format(backend, device, form, dtype, tokens):
    check(backend, device, block(dtype, form, tokens, top_k=6 if tokens > 16 else 2))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("limit", [math.inf, 0.75])
def test_every_activation(backend, device, activation, limit):
    check(backend, device, block(F32, tokens=2, hidden=40), activation, limit)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "hidden", "intermediate"),
    [(0, 2, 2, 8, 8), (3, 1, 1, 37, 5), (2, 6, 20, 16, 75), (33, 32, 2, 16, 20), (1, 1, 1, 1100, 16)],
)
def test_sizes(backend, device, tokens, top_k, experts, hidden, intermediate):
    check(backend, device, block(BF16, None, tokens, top_k, experts, hidden, intermediate))


def test_each_weight_has_its_own_format(backend, device):
    *inputs, gate_up, _ = block(BF16, FORMATS[0])
    for other in None, FORMATS[3]:
        check(backend, device, (*inputs, gate_up, block(BF16, other)[-1]))


@pytest.mark.parametrize("form", [None, FORMATS[0]], ids=str)
def test_another_ranks_expert_adds_nothing_whatever_its_weight(backend, device, form):
    x, _, routing, *weights = block(BF16, form, tokens=4)
    ids = torch.tensor([[3, 1], [-1, 2**32], [0, -(2**32)], [2, 0]])
    routing[(ids < 0) | (ids > 2)] = torch.nan
    check(backend, device, (x, ids, routing, *weights))
    assert not run(backend, device, (x, ids + 2**40, routing, *weights)).any()


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("form", [None, FORMATS[0]], ids=str)
def test_a_nan_stays_in_its_token_and_no_limit_hides_it(backend, device, form, activation):
    x, *others = block(BF16, form)
    x[1, 40] = torch.nan
    finite = run(backend, device, (x, *others), activation, 1.0).isfinite()
    assert not finite[1].any() and finite[0].all() and finite[2:].all()


def test_the_tolerance_tells_near_misses_apart():
    operands = block(F32)
    out = run(reference, "cpu", operands, "gelu", 3.0)
    for other in ("gelu_tanh", 3.0), ("gelu", 1.0):
        assert tolerances.experts_error(out, *operands, *other) > 1
