"""The backends' batch-invariant forms: a row has the same bits alone and among others, on any number of threads."""

import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from mixpass.kernels import reference
from tests.kernels import cases
from tests.kernels.packed import FORMATS, assert_product, moved, random_packed

MODULES = {"triton": "gpu.invariant", "cpu": "cpu.invariant", "reference": "invariant"}


@pytest.fixture(params=MODULES)
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        if not torch.cuda.is_available():  # The interpreter's dots are BLAS's, which sum by a row's place in the tile.
            monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.sum(a[:, :, None] * b, 1, dtype))
    return importlib.import_module(f"mixpass.kernels.{MODULES[request.param]}")


def is_native(backend):
    return ".cpu." in backend.__name__


def assert_invariant(run, count):
    """`run` takes a slice of the rows. Returns the result for all of them."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        whole = run(slice(0, count))
        torch.set_num_threads(3)
        for rows in slice(0, 1), slice(count - 1, count), slice(2, 9):
            assert torch.equal(run(rows), whole[rows])
    finally:
        torch.set_num_threads(threads)
    return whole


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", [None, FORMATS[0], FORMATS[-1]], ids=str)
def test_linears(backend, device, dtype, form):
    rows, outputs, inputs = (140, 300, 640) if is_native(backend) else (35, 24, 1024 // dtype.itemsize)
    weight = random_packed(form, outputs, inputs) if form else (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    x, placed = torch.randn(rows, inputs).to(dtype), moved(weight, device)
    assert_product(assert_invariant(lambda at: backend.linears(x[at].to(device), [placed], [None])[0], rows), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("transposed", "width"), [(False, 64), (True, 64), (True, 70)])
def test_head_linear(backend, device, dtype, transposed, width):
    x, weight = torch.randn(21, 2, width).to(device, dtype), (torch.randn(2, width, width) / 8).to(device, dtype)
    weight = weight.mT if transposed else weight
    whole = assert_invariant(lambda at: backend.head_linear(x[at], weight), len(x))
    assert_product(whole[:, 1], x[:, 1].cpu(), weight[1].cpu())


@pytest.mark.parametrize("form", [None, FORMATS[2]], ids=str)
def test_fused_experts(backend, device, form):
    shapes, count = ((2, 64, 128), (2, 128, 32)), 70
    weights = [random_packed(form, *shape) if form else torch.randn(shape).bfloat16() / 8 for shape in shapes]
    tokens = torch.randn(count, 128).bfloat16(), torch.randint(2, (count, 1)), torch.rand(count, 1)
    block = *(moved(weight, device) for weight in weights), "silu", 7.0
    whole = assert_invariant(lambda at: backend.fused_experts(*(each[at].to(device) for each in tokens), *block), count)
    expected = reference.fused_experts(*tokens, *weights, "silu", 7.0).float()
    assert (whole.cpu() - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("window", "top_k"), [(0, 0), (100, 0), (0, 160)])
def test_decode(backend, device, window, top_k):
    size, count, length = ("trained", 30, 900) if is_native(backend) else ("tiny", 10, 270)
    case = cases.decode_case(cases.SIZES[size], [(count, length)], window=window, top_k=top_k)

    def run(at):
        rows = replace(case.rows, query_starts=cases.ints([0, at.stop - at.start]), max_queries=at.stop - at.start)
        rows = replace(rows, lengths=cases.ints([length - count + at.stop]), max_length=length - count + at.stop)
        rows = replace(rows, indices=rows.indices[at]) if top_k else rows
        out, lse = replace(case, query=case.query[at], query_rope=case.query_rope[at], rows=rows).run(backend, device)
        return torch.cat([out.float(), lse[..., None]], 2)

    assert_invariant(run, count)
    case.check(backend, device)
