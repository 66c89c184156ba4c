import pytest
import torch

from mixpass.hf.version import Version


def last_bit(weight):
    weight.view(torch.int8)[3, 0] ^= 1


CHANGES = {
    "last bit": last_bit,
    "sign": lambda weight: weight.neg_(),
    "two signs": lambda weight: weight[:2, -1].neg_(),
    "rows swapped": lambda weight: weight.copy_(weight[[1, 0, 2, 3, 4, 5]]),
    "columns reversed": lambda weight: weight.copy_(weight.flip(1)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [7, 16])
def test_a_write_through_data_is_seen(change, dtype, width):
    torch.manual_seed(0)
    model = torch.nn.Linear(width, 6, dtype=dtype)
    before = Version(model).checksum()
    assert Version(model).checksum() == before
    CHANGES[change](model.weight.data)
    assert Version(model).checksum() != before


@pytest.mark.parametrize(
    "buffer",
    [torch.tensor(1.0), torch.ones(9)[1:], torch.ones(3, 5).T, torch.ones(4, 4)[:, 0], torch.ones(2, 3, 3).bool()],
)
def test_any_buffer_is_covered(buffer):
    model = torch.nn.Linear(2, 2, device="meta")
    model.register_buffer("odd", buffer)
    before = Version(model).checksum()
    buffer.zero_()
    assert Version(model).checksum() != before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_signs_that_cancel_as_integers(dtype):
    layer = torch.nn.Linear(64, 32, dtype=dtype)
    before, per_word = Version(layer).checksum(), 8 // dtype.itemsize
    layer.weight.data[:, per_word - 1 :: per_word] *= -1
    assert Version(layer).checksum() != before
