"""The exact values of a packed weight's codes.

To keep up with its memory, an H100 has under five instructions for each 4-bit weight, and a plain form compiles to
more. So a GPU runs PTX that makes two bf16 at a time, and only the interpreter runs the plain form.
"""

import triton
import triton.language as tl

from mixpass.kernels.gpu.numerics import INTERPRETED, cast, from_e4m3, multiply, multiply_add


def _ptx(setup: str, selectors: tuple[int, ...], pair: str, unit: int, offset: int) -> tl.constexpr:
    """For each of `prmt`'s selectors, `pair` makes two bf16 in `out`, which then take `* unit + offset`."""
    lines = [f"mov.b32 unit, {unit * 0x10001:#x};", f"mov.b32 offset, {offset * 0x10001:#x};", setup]
    for number, selector in enumerate(selectors):
        out = f"${number}"
        lines += [pair.format(out=out, selector=hex(selector)), f"fma.rn.bf16x2 {out}, {out}, unit, offset;"]
    return tl.constexpr("\n".join(["{", ".reg .b32 other, unit, offset;", *lines, "}"]))


# The tables of `lop3` are 0xEA for `a & b | c` and 0x6A for `a & b ^ c`. 0x4300 | n is the bf16 of 128 + n.
UINT4B8 = _ptx(
    "shr.b32 other, $4, 4;",
    (0x400, 0x501, 0x602, 0x703),
    "prmt.b32 {out}, $4, other, {selector}; lop3.b32 {out}, {out}, 0x000F000F, 0x43004300, 0xEA;",
    unit=0x3F80,  # 1
    offset=0xC308,  # -136
)
# With its sign on top and the rest in bits 8 to 6, a code is the bf16 of 2**-126 times its value.
E2M1 = _ptx(
    "shl.b32 other, $4, 4;",
    (0xC480, 0xD591, 0xE6A2, 0xF7B3),
    "prmt.b32 {out}, other, $4, {selector}; shl.b32 {out}, {out}, 2; and.b32 {out}, {out}, 0x81C081C0;",
    unit=0x7E80,  # 2**126
    offset=0x8000,  # -0
)


def _bytes_ptx(offset: int) -> tl.constexpr:
    """Seven bits fit the mantissa. The eighth turns `offset`, which is -128 or -256, into the other of the two."""
    pair = """prmt.b32 {out}, $2, 0, {selector};
    lop3.b32 offset, {out}, 0x00800080, other, 0x6A; lop3.b32 {out}, {out}, 0x007F007F, 0x43004300, 0xEA;"""
    return _ptx("mov.b32 other, offset;", (0x100, 0x302), pair, unit=0x3F80, offset=offset)


UINT8B128, INT8 = _bytes_ptx(0xC380), _bytes_ptx(0xC300)


@triton.constexpr_function
def ptx_of(name: str) -> tl.constexpr:
    return {"uint4b8": UINT4B8, "e2m1": E2M1, "uint8b128": UINT8B128, "int8": INT8}[name]


@triton.jit
def _plain_values(codes: tl.tensor, name: tl.constexpr) -> tl.tensor:
    codes = codes.to(tl.int32)
    if name == "uint4b8":
        values = tl.join(codes & 15, codes >> 4) - 8
    elif name == "e2m1":
        codes = tl.join(codes & 15, codes >> 4)
        values = ((codes & 8) << 28 | (codes & 7) << 22).to(tl.float32, bitcast=True) * 2.0**126
    else:
        values = (codes ^ 128 if name == "int8" else codes) - 128
    return cast(values, tl.bfloat16)


@triton.jit
def values_of(codes: tl.tensor, name: tl.constexpr, per_byte: tl.constexpr) -> tl.tensor:
    """Of bytes in one of `weights.CODES`. The two values of a byte lie along a new last axis."""
    if name == "e4m3":
        if not INTERPRETED and tl.target_info.cuda_capability_geq(8, 9):
            values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # The NaN code comes out as 480, which alone overflows here. Infinity times 0 is NaN.
            values = from_e4m3(codes, False)
            large = multiply(values, cast(tl.full((), 1.125 * 2.0**119, tl.float32), tl.bfloat16))
            values = multiply_add(large, cast(tl.full(codes.shape, 0, tl.float32), tl.bfloat16), values)
    elif INTERPRETED:
        values = _plain_values(codes, name)
    elif per_byte == 1:
        values = tl.inline_asm_elementwise(ptx_of(name), "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
    else:
        pairs = tl.inline_asm_elementwise(ptx_of(name), "=r,=r,=r,=r,r", [codes], tl.uint32, is_pure=True, pack=4)
        values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    return values
