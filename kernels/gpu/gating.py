"""The gated activation of an MoE block, as the epilogue of its first GEMM."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Gating:
    activation: str  # a key of `interface.ACTIVATIONS`
    limit: float
    top_k: int  # rows that read each token


@triton.jit
def _activate(gate: tl.tensor, gating: tl.constexpr) -> tl.tensor:
    name: tl.constexpr = gating.activation  # Triton 3.6 cannot pass a bare string to a function.
    if name == "silu":
        active = gate * tl.sigmoid(gate)
    elif name == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        active = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif name == "gelu":
        active = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        tl.static_assert(name == "relu")
        active = tl.where(gate < 0, 0.0, gate)
    return active


@triton.jit
def gated(tile: tl.tensor, gating: tl.constexpr) -> tl.tensor:
    """[outputs, rows] from [2 * outputs, rows], whose first half is the gate. `where` keeps a NaN, as torch does."""
    gate, up = tile.reshape(2, tile.shape[0] // 2, tile.shape[1]).permute(1, 2, 0).split()
    gate = tl.where(gate > gating.limit, gating.limit, gate)
    up = tl.where(up > gating.limit, gating.limit, tl.where(up < -gating.limit, -gating.limit, up))
    return _activate(gate, gating) * up
