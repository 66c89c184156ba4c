"""Arithmetic that gives the same result compiled and interpreted.

The interpreter cannot compute in bf16, and truncates where it should round. Only this file knows which is running.
"""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}[dtype]


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even."""
    if x.dtype != dtype:
        x = widen(x)
        if INTERPRETED and dtype == tl.bfloat16:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return cast(widen(a) * widen(b), a.dtype) if INTERPRETED else a * b


@triton.jit
def _plain_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _pieces(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bf16 tensors that sum to an fp32 one, the least first."""
    high = cast(x, tl.bfloat16)
    rest = x - widen(high)
    middle = cast(rest, tl.bfloat16)
    return cast(rest - widen(middle), tl.bfloat16), middle, high


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in fp32, with no operand rounded, not even to tf32.

    The operands have one dtype, or one is fp32 and the other bf16. That takes three dots, but on tensor cores.
    """
    if a.dtype == b.dtype:
        total = _plain_dot(a, b, total)
    elif a.dtype == tl.float32:
        low, middle, high = _pieces(a)
        total = _plain_dot(high, b, _plain_dot(middle, b, _plain_dot(low, b, total)))
    else:
        low, middle, high = _pieces(b)
        total = _plain_dot(a, high, _plain_dot(a, middle, _plain_dot(a, low, total)))
    return total


@triton.jit
def operand(keys: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`keys` as `dot` takes them beside an operand of `dtype`."""
    if keys.dtype != tl.bfloat16 or dtype != tl.float32:
        keys = cast(keys, dtype)
    return keys
