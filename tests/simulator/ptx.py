"""Executes the kernels' inline PTX from its text, on arrays of 32-bit words."""

import numpy as np

Word = np.uint32


def _permute(a, b, selectors):
    both, result = np.asarray(a, np.uint64) | np.asarray(b, np.uint64) << np.uint64(32), Word(0)
    for at in range(4):
        selector = int(selectors) >> 4 * at & 15
        byte = (both >> np.uint64(8 * (selector & 7))).astype(Word) & Word(255)
        result = result | ((byte >> 7) * Word(255) if selector & 8 else byte) << Word(8 * at)
    return result


def _look_up(a, b, c, table):
    """Each bit of the result is the bit of `table` that the operands' bits number."""
    result = Word(0)
    for number in range(8):
        if int(table) >> number & 1:
            result = result | (a if number & 4 else ~a) & (b if number & 2 else ~b) & (c if number & 1 else ~c)
    return result


def _fma_bf16x2(*words):
    a, b, c = ((np.atleast_1d(w).view(np.uint16).reshape(-1, 2).astype(Word) << 16).view(np.float32) for w in words)
    with np.errstate(all="ignore"):
        bits = (a.astype(np.float64) * b + c).astype(np.float32).view(Word)
    assert not (bits & 0xFFFF).any(), "the kernels rely on results that are exact in bf16"
    return (bits >> 16).astype(np.uint16).view(Word).reshape(-1)


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": lambda a, b: a << b,
    "shr.b32": lambda a, b: a >> b,
    "and.b32": lambda a, b: a & b,
    "prmt.b32": _permute,
    "lop3.b32": _look_up,
    "fma.rn.bf16x2": _fma_bf16x2,
}


def execute(text, words, outputs):
    """The output registers [words, outputs] of a block with one input register."""
    registers = {f"${outputs}": words}
    for line in text.split(";")[1:-1]:
        name, target, *sources = line.replace(",", " ").split()
        registers[target] = INSTRUCTIONS[name](*(registers[s] if s in registers else Word(int(s, 0)) for s in sources))
    return np.stack([registers[f"${number}"] for number in range(outputs)], axis=1)
