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
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in fp32. fp32 operands are not rounded to tf32."""
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")
