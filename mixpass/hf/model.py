"""What mixpass reads from a transformers model, and the copies on which it sets what no other caller may see."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixpass.hf import fingerprint
from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.packed.other_quantizers import use_packed_ops
from mixpass.hf.placement import execution_devices, offloaded_weights
from mixpass.hf.rope import depends_on_length
from mixpass.hf.wrappers import Rebinding, beneath_wrappers

DEFAULT_CONTEXT = 32768
# Where every module keeps its children, its tensors and its hooks.
REGISTRIES = frozenset(name for name, item in vars(nn.Module()).items() if isinstance(item, dict | set))


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )


def twin_of(module: nn.Module, cls: type, **changes: Any) -> Any:
    """An instance of `cls` on the module's own attributes, less the methods that were bound to the module."""
    twin: Any = object.__new__(cls)
    own = {
        name: item for name, item in vars(module).items() if name not in ("forward", "generate", "_compiled_call_impl")
    }
    vars(twin).update(own, **changes)
    return twin


def model_device(model: nn.Module) -> torch.device:
    """Where the model takes its inputs. `model.device` is "meta" if its first weight is offloaded."""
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


def copy_in_eval_mode(model: nn.Module) -> Any:
    """New modules and configs on the same tensors. Wrappers and hooks that call a module call its copy."""
    modules = list(model.modules())
    originals = [*modules, *_configs(modules)]
    twins = {id(original): object.__new__(type(original)) for original in originals}
    rebound = Rebinding(lambda item: twins.get(id(item)))
    for original in originals:
        state = vars(twins[id(original)])
        for name, item in list(vars(original).items()):
            if name in REGISTRIES:
                state[name] = (rebound(item) if item else item).copy()
            elif name != "_compiled_call_impl":
                state[name] = rebound(item)
        if isinstance(original, nn.Module):
            state["training"] = False
    return twins[id(model)]


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[Any]:
    """Gives the model itself, or a copy if any of it is in train mode."""
    yield copy_in_eval_mode(model) if any(module.training for module in model.modules()) else model


@contextmanager
def borrowed(model: nn.Module, traced: bool = False) -> Iterator[Any]:
    """Gives a copy in eval mode, whose modules and configs may be assigned to. It is of no use after the block."""
    twin = copy_in_eval_mode(model)
    for module in twin.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None  # It belongs to the caller's last call.
    try:
        with beneath_wrappers(twin):
            use_packed_ops(twin, traced)
        with torch.autocast(model_device(twin).type, enabled=False):
            yield twin
    finally:
        for module in list(twin.modules()):
            vars(module).clear()  # A module and its wrapper form a cycle, which would keep the weights alive.


def use_traceable_code(model: nn.Module) -> None:
    """Picks, among transformers' equivalent implementations, those that are plain tensor operations."""
    for config in _configs(model.modules()):
        config._experts_implementation_internal = "batched_mm"
        if config._attn_implementation != "sdpa":
            config._attn_implementation_internal = "eager"


class Parts:
    """A model's modules and tensors by path, from one walk: this is done at every call."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {
            f"{path}.{name}" if path else name: tensor
            for path, module in self.modules.items()
            for held in (module._parameters, module._buffers)
            for name, tensor in held.items()
            if tensor is not None
        }
        self.offloaded = offloaded_weights(self.modules)
        self.frozen = frozen_paths(self.modules)
        self.ropes = [each for each in self.modules.values() if "rope_type" in vars(each) and depends_on_length(each)]

    def structure(self) -> Hashable:
        """A fingerprint of everything that a trace depends on, which is all but the values of the weights."""
        ties: dict[int, str] = {}
        tensors = [
            (path, tensor.shape, tensor.dtype)  # the model's own forward unties them
            if path in self.offloaded
            else (ties.setdefault(id(tensor), path), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            for path, tensor in sorted(self.tensors.items())  # a parametrization reorders them
        ]
        return fingerprint.of_model(self.modules, *tensors)


def structure(model: nn.Module) -> Hashable:
    return Parts(model).structure()
