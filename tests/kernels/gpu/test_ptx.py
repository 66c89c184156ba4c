"""The interpreter cannot run PTX, so these tests do, for each code in each byte of a word."""

import pytest
import torch

from mixpass.kernels.weights import CODES
from tests.simulator import ptx


@pytest.mark.parametrize("name", CODES)
def test_the_assembly_widens_every_code(backend, name):
    from mixpass.kernels.gpu.codes import ptx_of
    from mixpass.kernels.gpu.numerics import FROM_E4M3

    text, outputs = FROM_E4M3 if name == "e4m3" else ptx_of(name), 16 // CODES[name].bits
    codes = torch.stack([torch.randperm(256) for _ in range(4)], dim=1).to(torch.uint8)
    words = ptx.execute(text.value, codes.numpy().view(ptx.Word)[:, 0].copy(), outputs)
    values = torch.from_numpy(words.view("int16"))
    if CODES[name].bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    expected = torch.tensor(CODES[name].values, dtype=torch.bfloat16)[codes.long()]
    assert torch.equal(values[~expected.isnan()], expected.view(torch.int16)[~expected.isnan()])
