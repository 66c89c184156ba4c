"""The interpreter cannot run PTX, so these tests do, for each code in each byte of a word."""

import pytest
import torch

from mixpass.kernels.weights import CODES


def permute(a, b, selectors):
    picked = [(a | b << 32) >> 8 * (selectors >> 4 * at & 7) & 0xFF for at in range(4)]
    signs = [selectors >> 4 * at & 8 for at in range(4)]
    return sum(((byte >> 7) * 0xFF if signs[at] else byte) << 8 * at for at, byte in enumerate(picked))


def look_up(a, b, c, table):
    """Each bit of the result is the bit of `table` that the operands' bits number."""
    numbers = [(a >> at & 1) << 2 | (b >> at & 1) << 1 | c >> at & 1 for at in range(32)]
    return sum((table >> number & 1) << at for at, number in enumerate(numbers))


def fused(*words):
    a, b, c = (word.int().view(torch.bfloat16).view(-1, 2).double() for word in words)
    return (a * b + c).bfloat16()


INSTRUCTIONS = {
    "mov.b32": lambda a: torch.as_tensor(a).view(-1),
    "prmt.b32": permute,
    "shl.b32": lambda a, b: a << b & 0xFFFFFFFF,
    "shr.b32": lambda a, b: a >> b,
    "and.b32": lambda a, b: a & b,
    "lop3.b32": look_up,
    "fma.rn.bf16x2": fused,
}


@pytest.mark.parametrize("name", CODES)
def test_the_assembly_widens_every_code(backend, name):
    from mixpass.kernels.gpu.codes import ptx_of
    from mixpass.kernels.gpu.numerics import FROM_E4M3

    ptx, outputs = FROM_E4M3 if name == "e4m3" else ptx_of(name), 16 // CODES[name].bits
    codes = torch.stack([torch.randperm(256) for _ in range(4)], dim=1).to(torch.uint8)
    registers = {f"${outputs}": codes.view(torch.int32)[:, 0].long() & 0xFFFFFFFF}
    for line in ptx.value.split(";")[1:-1]:
        operation, target, *sources = line.replace(",", "").split()
        registers[target] = INSTRUCTIONS[operation](*(registers[s] if s in registers else int(s, 0) for s in sources))
    values = torch.cat([registers[f"${number}"] for number in range(outputs)], dim=1)
    if CODES[name].bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    expected = torch.tensor(CODES[name].values, dtype=torch.bfloat16)[codes.long()]
    assert torch.equal(values.view(torch.int16)[~expected.isnan()], expected.view(torch.int16)[~expected.isnan()])
