"""The device on which the Triton backend is tested: a GPU if there is one, and else the CPU, in the interpreter."""

import copy
import functools

import torch

from tests import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def model_on_device(name):
    """Do not change it."""
    model = oracle.shared_model(name)
    return model if DEVICE == "cpu" else copy.deepcopy(model).to(DEVICE)
