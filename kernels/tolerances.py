"""How far a kernel may be from its reference implementation. The tests and a GPU's warm-up both use these.

Each function gives the worst error as a share of the allowed one. A result passes if that is at most 1, so NaN fails.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mixpass.kernels.interface import ACTIVATIONS


class Tolerance(NamedTuple):
    absolute: float
    relative: float
    cosine: float


# FlashMLA's, against fp32 on the same quantised cache, for keys with a deviation of 0.1.
FLASH_MLA = {"decode": Tolerance(1e-3, 2.01 / 128, 5e-6), "prefill": Tolerance(8e-4, 3.01 / 128, 7e-6)}
TRUE_FP32 = Tolerance(2e-6, 1e-5, 1e-11)  # tf32 is a hundred times worse


def _worst(actual: Tensor, exact: Tensor, allowed: Tensor | float) -> Tensor:
    """The largest error over `allowed`. Equal infinities count as no error."""
    shares = ((actual - exact).abs() / allowed).where(actual != exact, 0)
    return torch.cat([shares.flatten(), shares.new_zeros(1)]).max()


def exact_error(actual: Tensor, exact: Tensor) -> float:
    return _worst(actual.double(), exact.double(), 0.0).item()


def attention_error(kernel: str, stored: torch.dtype, actual: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    """`actual` and `exact` each hold an output and its log-sum-exp. `stored` is the dtype of the cached keys."""
    tolerance = TRUE_FP32 if actual[0].dtype == stored == torch.float32 else FLASH_MLA[kernel]
    out, lse, exact_out, exact_lse = (each.double() for each in (*actual, *exact))
    elements = _worst(out, exact_out, (tolerance.relative * exact_out.abs()).clamp(min=tolerance.absolute))
    squares = (out.square() + exact_out.square()).sum()
    cosine = _worst((out - exact_out).square().sum(), out.new_zeros(()), tolerance.cosine * squares)
    return torch.stack([elements, cosine, _worst(lse, exact_lse, 2e-5 + 8.01 / 65536 * exact_lse.abs())]).max().item()


def scores_error(actual: Tensor, exact: Tensor) -> float:
    """The error of an indexer's scores, which must have fp32's precision. tf32 would be thirty times the limit."""
    return _worst(actual, exact, 1e-5 * exact.nan_to_num(neginf=0).abs().max()).item()


def matmul_error(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, slack: float = 0) -> float:
    """The error of `out` as `x @ weight.T + bias`. Each term may be off by two roundings, plus `slack` times itself."""
    x, weight, eps = x.double(), weight.double(), torch.finfo(out.dtype).eps
    exact = x @ weight.T + (0 if bias is None else bias.double())
    # The errors of many terms add up like their squares. This allows six standard deviations.
    terms = (x.square() @ weight.T.square()).sqrt()
    return _worst(out.double(), exact, terms * (2 * eps + slack + 2e-6) + eps * exact.abs()).item()


def experts_error(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    routing: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    limit: float,
    slack: float = 0,
) -> float:
    """As `matmul_error`, for `fused_experts`. The first matmul's errors are carried through the second."""
    x, eps = x.double(), torch.finfo(out.dtype).eps
    exact, squares, rounded = (x.new_zeros(out.shape) for _ in range(3))
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        first, second, own = first.double(), second.double(), routing.double().where(ids == expert, 0)
        (gate, up), (gate_squares, up_squares) = (x @ first.T).chunk(2, 1), (x.square() @ first.T.square()).chunk(2, 1)
        active, up = ACTIVATIONS[activation](gate.clamp(max=limit)), up.clamp(-limit, limit)
        output, size = (active * up) @ second.T, own.abs().sum(1, keepdim=True)
        # No activation's slope is much above 1.
        carried = up.square() * gate_squares + active.square() * up_squares + (active * up).square()
        exact += own.sum(1, keepdim=True) * output
        squares += size.square() * (carried @ second.T.square())
        rounded += size * output.abs()
    return _worst(out.double(), exact, squares.sqrt() * (2 * eps + slack + 2e-6) + 2 * eps * rounded).item()
