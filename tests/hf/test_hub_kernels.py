"""A model whose modules have kernels from the Hub. A local layer stands in for the download."""

from types import MethodType

import pytest
import torch
from torch import nn

from mixpass.hf.transformers_private import KERNEL_FUNCTIONS, KERNEL_REPOSITORY
from tests import oracle
from tests.hardware import DEVICE


def with_kernel(module):
    class Kernel(nn.Module):
        def forward(self, *args, **kwargs):
            args[0].cpu().numpy()  # A real kernel too needs the tensor's memory, which a trace does not have.
            return type(self).forward(self, *args, **kwargs)

    vars(module).update({"forward": MethodType(Kernel.forward, module), KERNEL_REPOSITORY: "kernels-community/x"})


@pytest.fixture
def model():
    model = oracle.one_layer().to(DEVICE).requires_grad_(False)
    for module in model.modules():
        if "RMSNorm" in type(module).__name__ or "SiLU" in type(module).__name__:
            with_kernel(module)
        for function in vars(module).get(KERNEL_FUNCTIONS, {}).values():
            with_kernel(function)
    return model


def forwards(model):
    modules = [
        each for module in model.modules() for each in (module, *vars(module).get(KERNEL_FUNCTIONS, {}).values())
    ]
    return [(module, vars(module).get("forward"), vars(module).get(KERNEL_REPOSITORY)) for module in modules]


def test_compile_takes_the_model_and_leaves_its_kernels(model):
    before = forwards(model)
    fast = oracle.assert_generates_alike(model, lengths=(4,), new=2)
    assert forwards(model) == before and not fast.engine.runner.program.calls


def test_a_forward_that_replaced_the_kernel_is_kept(model):
    model.model.norm.forward = MethodType(lambda norm, x: torch.tanh(x) * norm.weight, model.model.norm)
    oracle.assert_generates_alike(model, lengths=(4,), new=2)
