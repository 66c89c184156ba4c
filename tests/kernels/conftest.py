import importlib

import pytest
import torch

MODULES = {"triton": "gpu.backend", "cpu": "cpu.backend", "reference": "reference"}


@pytest.fixture(params=MODULES)
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return importlib.import_module(f"mixpass.kernels.{MODULES[request.param]}")


@pytest.fixture
def device(backend):
    return "cuda" if ".gpu." in backend.__name__ and torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
