"""What mixpass reads from a transformers model, and the copies on which it sets what no other caller may see."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixpass.hf import transformers_private
from mixpass.hf.hub_kernels import without_hub_kernels
from mixpass.hf.notes import REGISTRIES, SMALL, copied_notes, rebind_members
from mixpass.hf.packed.other_quantizers import use_packed_ops
from mixpass.hf.placement import execution_devices
from mixpass.hf.wrappers import Rebinding, beneath_wrappers
from mixpass.torch_private import COMPILED_CALL

DEFAULT_CONTEXT = 32768


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )


def model_device(model: nn.Module) -> torch.device:
    """The device on which the model takes its inputs. `model.device` is "meta" if its first weight is offloaded."""
    path, first = next(model.named_parameters())
    if not first.is_meta:
        return first.device
    parents = ["", *itertools.accumulate(path.split(".")[:-1], "{}.{}".format)]
    return execution_devices({each: model.get_submodule(each) for each in parents}).get(parents[-1], first.device)


def embedding_shape(model: Any) -> torch.Size:
    """The vocabulary and the width of the input embedding, even if it is wrapped."""
    lookup = model.get_input_embeddings()
    return cast(Tensor, lookup.weight if hasattr(lookup, "weight") else next(lookup.parameters())).shape


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT


def _configs(modules: Iterable[nn.Module]) -> list[Any]:
    held = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
    return [config for config in held.values() if isinstance(config, PreTrainedConfig)]


def copy_in_eval_mode(model: nn.Module, own_notes: bool = False, tensors: Callable[[Tensor], Any] | None = None) -> Any:
    """New modules and configs on the same tensors. Wrappers and hooks that call a module call its copy.

    With `own_notes`, the modules' lists, dicts and plain objects are new too. `tensors` gives each tensor's stand-in.
    """
    modules = list(model.modules())
    originals = [*modules, *_configs(modules)]
    copies = {id(original): object.__new__(type(original)) for original in originals}
    notes = copied_notes(modules) if own_notes else {}
    copies |= notes
    rebound = Rebinding(lambda item: tensors(item) if tensors and isinstance(item, Tensor) else copies.get(id(item)))
    for item in notes.values():
        rebind_members(item, rebound)
    for original in originals:
        state = vars(copies[id(original)])
        for name, item in list(vars(original).items()):
            if name in REGISTRIES:
                state[name] = (rebound(item) if item else item).copy()
            elif name != COMPILED_CALL:
                state[name] = rebound(item)
        if isinstance(original, nn.Module):
            state["training"] = False
    return copies[id(model)]


def in_eval_mode(model: nn.Module) -> Any:
    """The model itself, or a copy if any of it is in train mode."""
    return copy_in_eval_mode(model) if any(module.training for module in model.modules()) else model


def _ready_to_run(copied: Any, traced: bool) -> Any:
    for module in copied.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None  # It belongs to the caller's last call.
    with beneath_wrappers(copied):
        if traced:
            without_hub_kernels(copied)
        use_packed_ops(copied, traced)
    return copied


def isolated(module: nn.Module, clone_buffers: bool = False) -> Any:
    """A copy in eval mode on the same memory. Only a write in place to a tensor reaches the original from it.

    With `clone_buffers`, that must be a parameter or a large tensor.
    """

    def alias(tensor: Tensor) -> Tensor:
        if type(tensor) is nn.Parameter:
            return nn.Parameter(tensor.detach(), requires_grad=False)
        if type(tensor) is not Tensor:
            return tensor
        return tensor.detach().clone() if clone_buffers and tensor.numel() <= SMALL else tensor.detach()

    return _ready_to_run(copy_in_eval_mode(module, own_notes=True, tensors=alias), traced=False)


@contextmanager
def borrowed(model: nn.Module, traced: bool = False) -> Iterator[Any]:
    """Gives a copy in eval mode, whose modules and configs may be assigned to. It is of no use after the block."""
    copied = copy_in_eval_mode(model, own_notes=True)
    try:
        _ready_to_run(copied, traced)
        with torch.autocast(model_device(copied).type, enabled=False):
            yield copied
    finally:
        for module in list(copied.modules()):
            vars(module).clear()  # A module and its wrapper form a cycle, which would keep the weights alive.


def use_traceable_code(model: nn.Module) -> None:
    for config in _configs(model.modules()):
        transformers_private.use_traceable_code(config)
