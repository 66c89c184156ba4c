import pytest


@pytest.fixture
def backend():
    pytest.importorskip("triton")
    from mixpass.kernels.gpu import backend

    return backend
