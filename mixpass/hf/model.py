"""What mixpass reads from a transformers model, and how it borrows one without leaving a trace."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixpass.hf.packed.modules import frozen_paths
from mixpass.hf.packed.other_quantizers import use_packed_ops
from mixpass.hf.placement import execution_devices, offloaded_weights
from mixpass.hf.rope import depends_on_length
from mixpass.hf.wrappers import beneath_wrappers

DEFAULT_CONTEXT = 32768
PLAIN = (bool, int, float, str, type(None), torch.dtype)
PLAIN_TYPES = frozenset(PLAIN) - {torch.dtype}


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


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def borrowed(model: nn.Module, traced: bool = False) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards undoes every assignment to its modules and their configs."""
    saved = [(holder, vars(holder)) for holder in (*model.modules(), *_configs(model.modules()))]
    try:
        for holder, state in saved:
            object.__setattr__(holder, "__dict__", dict(state))
            if isinstance(holder, nn.Module):
                vars(holder).update(training=False, _buffers=dict(holder._buffers), _compiled_call_impl=None)
        with beneath_wrappers(model):
            use_packed_ops(model, traced)
        with torch.autocast(model_device(model).type, enabled=False):
            yield
    finally:
        for holder, state in saved:
            object.__setattr__(holder, "__dict__", state)


def use_traceable_code(model: nn.Module) -> None:
    """Picks, among transformers' equivalent implementations, those that are plain tensor operations."""
    for config in _configs(model.modules()):
        config._experts_implementation_internal = "batched_mm"
        if config._attn_implementation != "sdpa":
            config._attn_implementation_internal = "eager"


def _only_asks_for_gradients(hook: Any) -> bool:
    """transformers adds one more such hook whenever checkpointing is turned on, which TRL does after each rollout."""
    return isinstance(hook, FunctionType) and hook.__name__ == "make_inputs_require_grads"


def _setting(item: Any) -> Hashable:
    if isinstance(item, dict):
        if not item:
            return ()
        return tuple([(key, _setting(entry)) for key, entry in item.items() if not _only_asks_for_gradients(entry)])
    if isinstance(item, nn.Module):
        return id(item)
    if isinstance(item, torch.dtype):
        return str(item).removeprefix("torch.")  # as `save_pretrained` leaves it in the config
    if isinstance(item, PLAIN):
        return item
    if isinstance(item, list | tuple | set):
        return tuple(map(_setting, item))
    if isinstance(item, FunctionType | MethodType | functools.partial):
        return id(item), weakref.ref(item)  # a later function may be given a dead one's id
    return id(item)


# Attributes that do not change the traced forward, or that `structure` describes in its own way.
UNTRACED = {"training", "_parameters", "_buffers", "generation_config", "use_cache", "gradient_checkpointing"}
UNTRACED |= {"_gradient_checkpointing_func", "_experts_implementation_internal", "_name_or_path", "architectures"}
UNTRACED |= {"_kernels_mode", "_require_grads_hook", "_require_grads_hooks"}
UNTRACED |= vars(nn.Module()).keys() - {"_modules", "_forward_pre_hooks", "_forward_hooks"}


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
        settings: list[Any] = []
        traced = [each for each in self.modules.values() if each not in self.ropes]  # those rewrite their own state
        for holder in (*traced, *_configs(self.modules.values())):
            settings.append(type(holder))
            for name, item in vars(holder).items():
                if name not in UNTRACED:
                    settings += name, item if type(item) in PLAIN_TYPES else _setting(item)
        ties: dict[int, str] = {}
        tensors = [
            (path, tensor.shape, tensor.dtype)  # the model's own forward unties them
            if path in self.offloaded
            else (ties.setdefault(id(tensor), path), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            for path, tensor in sorted(self.tensors.items())  # a parametrization reorders them
        ]
        return tuple(settings), tuple(tensors)


def structure(model: nn.Module) -> Hashable:
    return Parts(model).structure()
