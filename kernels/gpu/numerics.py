"""Arithmetic that gives the same result compiled and interpreted.

The interpreter cannot compute in bf16, and truncates where it should round. Only this file and `codes.py` know
which is running.
"""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}[dtype]


@triton.jit
def upcast(x: tl.tensor, paired: tl.constexpr = False) -> tl.tensor:
    """To fp32. For bf16 that are `paired` in registers, a shift takes fewer instructions than the conversion."""
    if (INTERPRETED or paired) and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even."""
    if x.dtype != dtype:
        x = upcast(x)
        if INTERPRETED and dtype == tl.bfloat16:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return cast(upcast(a) * upcast(b), a.dtype) if INTERPRETED else a * b


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return cast(upcast(a) * upcast(b) + upcast(c), a.dtype) if INTERPRETED else tl.fma(a, b, c)


# `from_e4m3` for the four codes in $2, in four instructions a pair. From the plain form the compiler makes eight.
FROM_E4M3 = tl.constexpr("""{
.reg .b32 low, high, unit, zero;
mov.b32 unit, 0x7B807B80;
mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
fma.rn.bf16x2 $0, low, unit, zero;
fma.rn.bf16x2 $1, high, unit, zero;
}""")


@triton.jit
def from_e4m3(codes: tl.tensor, opaque: tl.constexpr) -> tl.tensor:
    """Bytes to bf16, exactly, but for the NaN code. sm_80 has no such conversion.

    `opaque` hides from Triton that the values were bytes, or it would lay out an mma in a way that ldmatrix cannot
    transpose. A loop of tcgen05 dots does not compile with it.
    """
    if INTERPRETED:
        # With its sign kept on top and the rest moved up by 4, a code is the bf16 of 2**-120 times its value.
        small = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 4 & -0x7810).to(tl.bfloat16, bitcast=True)
        values = cast(upcast(small) * 2.0**120, tl.bfloat16)
    else:
        values = tl.inline_asm_elementwise(FROM_E4M3, "=r,=r,r", [codes], tl.bfloat16, is_pure=not opaque, pack=4)
    return values


@triton.jit
def _plain_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = upcast(a), upcast(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _pieces(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bf16 tensors that sum to an fp32 one, the least first."""
    high = cast(x, tl.bfloat16)
    rest = x - upcast(high)
    middle = cast(rest, tl.bfloat16)
    return cast(rest - upcast(middle), tl.bfloat16), middle, high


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
