import functools

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.cases import BF16, F16, F32, embedded, linear, moved

DTYPES = pytest.mark.parametrize("dtype", [F32, BF16, F16])
TRANSPOSED = pytest.mark.parametrize("transposed", [False, True])


def operands(dtype, x_shape, weight_shape, transposed=False):
    weight = (torch.randn(weight_shape) / weight_shape[-1] ** 0.5).to(dtype)
    return embedded(torch.randn(x_shape).to(dtype)), embedded(weight.mT).mT if transposed else weight


def check(function, device, arguments, exact):
    """Within a rounding of the result, so the sums must be fp32."""
    out, dtype = function(*(moved(argument, device) for argument in arguments)).cpu(), arguments[0].dtype
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), exact, atol=1e-5 + torch.finfo(dtype).eps / 8, rtol=torch.finfo(dtype).eps)


@DTYPES
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 8), (1, 576, 100), (5, 37, 3), (70, 200, 131)])
def test_linear(backend, device, dtype, biased, rows, inputs, outputs):
    x, weight = operands(dtype, (rows, inputs), (outputs, inputs))
    bias = torch.randn(outputs).to(dtype) if biased else None
    exact = x.double() @ weight.double().T + (bias.double() if biased else 0)
    check(functools.partial(linear, backend), device, (x, weight, bias), exact)


@pytest.mark.parametrize("inputs", [200, 224])
def test_a_nan_stays_in_its_row_on_amx(backend, device, monkeypatch, inputs):
    def reading_whole_tiles(x, weight, bias):
        """What torch does on such a CPU: each row runs on into the next, against zero weights."""
        beyond = -inputs % 32 if x.is_cpu and x.dtype == BF16 else 0
        return plain(torch.cat([x, x.roll(-1, 0)[:, :beyond]], 1), F.pad(weight, (0, beyond)), bias)

    plain = F.linear
    monkeypatch.setattr(F, "linear", reading_whole_tiles)
    monkeypatch.setattr("mixpass.kernels.cpu.backend.FAST_BF16_MATMUL", True)
    x, weight = (torch.randn(rows, inputs, dtype=BF16, device=device) for rows in (70, 131))
    x[5] = torch.nan
    assert linear(backend, x, weight, None).isnan().any(1).nonzero().tolist() == [[5]]


@DTYPES
@TRANSPOSED
@pytest.mark.parametrize(("rows", "heads", "inputs", "outputs"), [(1, 9, 32, 256), (7, 4, 56, 20), (40, 3, 131, 33)])
def test_head_linear(backend, device, dtype, transposed, rows, heads, inputs, outputs):
    x, weight = operands(dtype, (rows, heads, inputs), (heads, outputs, inputs), transposed)
    check(backend.head_linear, device, (x, weight), torch.einsum("thi,hoi->tho", x.double(), weight.double()))


@DTYPES
@TRANSPOSED
@pytest.mark.parametrize(
    ("rows", "count", "inputs", "outputs"), [(0, 2, 8, 8), (1, 1, 16, 16), (6, 20, 37, 150), (170, 5, 200, 24)]
)
def test_routed_linear(backend, device, dtype, transposed, rows, count, inputs, outputs):
    x, weight = operands(dtype, (rows, inputs), (count, outputs, inputs), transposed)
    experts = (torch.rand(rows) ** 3 * count).long()  # crowded at one end
    experts[experts == 1] = 0
    weight[1:2] = torch.nan
    exact = torch.einsum("ti,toi->to", x.double(), weight.double()[experts])
    check(backend.routed_linear, device, (x, weight, experts), exact)
