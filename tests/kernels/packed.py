"""Random packed weights, and the tolerance of products with them."""

import torch

from mixpass.kernels import reference, tolerances
from mixpass.kernels.weights import CODES, Packed, WeightFormat

FORMATS = [
    WeightFormat("uint4b8", (1, 32), torch.bfloat16),
    WeightFormat("uint4b8", (1, 128), torch.float16),
    WeightFormat("e2m1", (1, 32), torch.float8_e8m0fnu),
    WeightFormat("uint8b128", (1, 32), torch.float32),
    WeightFormat("int8", (1, 4096), torch.bfloat16),
    WeightFormat("e4m3", (128, 128), torch.float32, parts=2),
    WeightFormat("e4m3", (28, 20), torch.float8_e8m0fnu),
]


def random_packed(form, *shape):
    """Of about unit gain."""
    *stack, outputs, inputs = shape
    codes = torch.randint(256, (*stack, outputs, inputs // form.per_byte), dtype=torch.uint8)
    if form.codes == "e4m3":
        codes[codes & 127 == 127] = 1
    largest = torch.tensor(CODES[form.codes].values).nan_to_num().abs().max()
    scales = (0.5 + 3 * torch.rand(*stack, *form.scale_shape(outputs, inputs))) / largest / max(1, inputs) ** 0.5
    return Packed(codes, scales.to(form.scale_dtype), form)


def moved(item, device):
    return (
        Packed(item.codes.to(device), item.scales.to(device), item.format) if type(item) is Packed else item.to(device)
    )


def assert_product(out, x, weight, bias=None):
    """In half precision a weight may be rounded, and so may the activations that meet a 4-bit one, to 8 bits."""
    plain = reference.dequantize(weight, torch.float32) if isinstance(weight, Packed) else weight
    assert out.dtype == x.dtype
    in_bytes = isinstance(weight, Packed) and weight.format.per_byte == 2 and x.itemsize == 2
    assert tolerances.matmul_error(out.cpu(), x, plain, bias, slack=0.04 * in_bytes) <= 1
