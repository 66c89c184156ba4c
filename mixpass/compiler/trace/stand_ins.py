"""A model on several devices, or with offloaded weights, is traced on fake weights as if it were all on one device.

The matchers then meet no copy between devices, and identical layers stay identical wherever they are.
"""

import torch
from torch import Tensor, nn

from mixpass import torch_private
from mixpass.hf.rope import depends_on_length
from mixpass.torch_private import pytree


def use_stand_ins(model: nn.Module, main: torch.device, mode: torch_private.FakeTensorMode) -> None:
    """Gives a borrowed model fake weights on one device."""
    made: dict[Tensor, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor not in made:
            with mode:
                fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=main)
                made[tensor] = nn.Parameter(fake, requires_grad=False) if isinstance(tensor, nn.Parameter) else fake
            vars(made[tensor])["stands_in"] = True
        return made[tensor]

    for module in model.modules():
        if not depends_on_length(module):  # a host call needs its real buffers
            for held in torch_private.parameters_of(module), torch_private.buffers_of(module):
                held.update(pytree.tree_map_only(Tensor, stand_in, dict(held)))


def is_stored(tensor: Tensor) -> bool:
    """Whether the tensor is a weight or a stand-in for one, and not an intermediate value of the trace."""
    return not isinstance(tensor, torch_private.FakeTensor) or "stands_in" in vars(tensor)
