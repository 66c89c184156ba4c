"""How far a kernel may be from its twin. Each function gives the worst error as a share of what is allowed.

A result passes if that is at most 1, which NaN is not. The tests and a GPU's warm-up both judge by these.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    absolute: float
    relative: float
    cosine: float


# FlashMLA's, against fp32 on the same quantised cache, for keys with a deviation of 0.1.
FLASH_MLA = {"decode": Tolerance(1e-3, 2.01 / 128, 5e-6), "prefill": Tolerance(8e-4, 3.01 / 128, 7e-6)}
TRUE_FP32 = Tolerance(2e-6, 1e-5, 1e-11)  # tf32 is a hundred times worse


def _worst(actual: Tensor, exact: Tensor, allowed: Tensor | float) -> Tensor:
    """Equal infinities agree."""
    shares = ((actual - exact).abs() / allowed).where(actual != exact, 0)
    return torch.cat([shares.flatten(), shares.new_zeros(1)]).max()


def exact_error(actual: Tensor, exact: Tensor) -> float:
    return _worst(actual.double(), exact.double(), 0.0).item()


def attention_error(kernel: str, stored: torch.dtype, actual: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    """Both are an output and its log-sum-exp. `stored` is the dtype of the keys."""
    tolerance = TRUE_FP32 if actual[0].dtype == stored == torch.float32 else FLASH_MLA[kernel]
    out, lse, exact_out, exact_lse = (each.double() for each in (*actual, *exact))
    elements = _worst(out, exact_out, (tolerance.relative * exact_out.abs()).clamp(min=tolerance.absolute))
    squares = (out.square() + exact_out.square()).sum()
    cosine = _worst((out - exact_out).square().sum(), out.new_zeros(()), tolerance.cosine * squares)
    return torch.stack([elements, cosine, _worst(lse, exact_lse, 2e-5 + 8.01 / 65536 * exact_lse.abs())]).max().item()


def scores_error(actual: Tensor, exact: Tensor) -> float:
    """An indexer may round neither its query nor its keys, whatever their types: tf32 is thirty times worse."""
    return _worst(actual, exact, 1e-5 * exact.nan_to_num(neginf=0).abs().max()).item()


def product_error(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, slack: float = 0) -> float:
    """`weight` is exact. Each term may be off by two roundings, and by `slack` of itself."""
    x, weight, eps = x.double(), weight.double(), torch.finfo(out.dtype).eps
    exact = x @ weight.T + (0 if bias is None else bias.double())
    # The errors of many terms add up like their squares. This allows six standard deviations.
    terms = (x.square() @ weight.T.square()).sqrt()
    return _worst(out.double(), exact, terms * (2 * eps + slack + 2e-6) + eps * exact.abs()).item()
