"""transformers can swap a module's forward for a kernel from the Hub. No trace can see into such a kernel."""

from types import MethodType

from torch import nn

from mixpass.hf.transformers_private import KERNEL_FUNCTIONS, KERNEL_REPOSITORY, UNHOOKED_FORWARD


def _has_kernel(module: nn.Module) -> bool:
    """A kernel is the `forward` of another class. Anything else was put there later, and is part of the model."""
    forward = vars(module).get(UNHOOKED_FORWARD, vars(module).get("forward"))
    is_method = isinstance(forward, MethodType) and forward.__qualname__.endswith(".forward")
    return KERNEL_REPOSITORY in vars(module) and is_method


def without_hub_kernels(model: nn.Module) -> None:
    """Gives a borrowed model the torch code that its kernels stand for. The probe still compares with the kernels."""
    for module in model.modules():
        state = vars(module)
        if _has_kernel(module):
            del state[KERNEL_REPOSITORY]
            module.forward = MethodType(type(module).forward, module)
        if functions := state.get(KERNEL_FUNCTIONS):  # The copy shares these with the user's model.
            swapped = {name: type(each)() for name, each in functions.items() if _has_kernel(each)}
            state[KERNEL_FUNCTIONS] = functions | swapped
