"""What mixpass reads from a transformers model, and how it borrows one without leaving a trace."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixpass.errors import UnsupportedModelError
from mixpass.fp8_weights import dequantize_in_forward
from mixpass.rope import depends_on_length

DEFAULT_CONTEXT = 32768
PLAIN = (bool, int, float, str, type(None), torch.dtype)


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
    devices = {parameter.device: path for path, parameter in model.named_parameters()}
    if len(devices) != 1 or torch.device("meta") in devices:
        places = ", ".join(f"{path} is on {device}" for device, path in devices.items()) or "it has no weights"
        raise UnsupportedModelError(f"mixpass needs all of a model's weights in the memory of one device: {places}")
    return next(iter(devices))


def embedding_shape(model: Any) -> torch.Size:
    """The vocabulary and the width of the input embedding, even if it is wrapped."""
    lookup = model.get_input_embeddings()
    return cast(Tensor, lookup.weight if hasattr(lookup, "weight") else next(lookup.parameters())).shape


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT


def _configs(model: nn.Module) -> list[Any]:
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())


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
def borrowed(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode with its FP8 weights dequantised on use, and afterwards undoes every assignment to
    its modules and their configs."""
    saved = [(holder, vars(holder)) for holder in (*model.modules(), *_configs(model))]
    try:
        for holder, state in saved:
            object.__setattr__(holder, "__dict__", dict(state))
            if isinstance(holder, nn.Module):
                vars(holder).update(training=False, _buffers=dict(holder._buffers), _compiled_call_impl=None)
        dequantize_in_forward(model)
        with torch.autocast(model_device(model).type, enabled=False):
            yield
    finally:
        for holder, state in saved:
            object.__setattr__(holder, "__dict__", state)


def use_traceable_code(model: nn.Module) -> None:
    """Picks, among transformers' equivalent implementations, those that are plain tensor operations."""
    for config in _configs(model):
        config._experts_implementation_internal = "batched_mm"
        if config._attn_implementation != "sdpa":
            config._attn_implementation_internal = "eager"


def _only_asks_for_gradients(hook: Any) -> bool:
    """transformers adds one more such hook whenever checkpointing is turned on, which TRL does after each rollout."""
    return isinstance(hook, FunctionType) and hook.__name__ == "make_inputs_require_grads"


def _setting(item: Any) -> Hashable:
    if isinstance(item, PLAIN):
        return item
    if isinstance(item, dict):
        if not item:
            return ()
        return tuple((key, _setting(entry)) for key, entry in item.items() if not _only_asks_for_gradients(entry))
    if isinstance(item, list | tuple | set):
        return tuple(map(_setting, item))
    if isinstance(item, FunctionType | MethodType | functools.partial):
        return id(item), weakref.ref(item)  # a later function may be given a dead one's id
    return id(item)


# Attributes that do not change the traced forward, or that `structure` describes in its own way.
UNTRACED = {"training", "_parameters", "_buffers", "generation_config", "use_cache", "gradient_checkpointing"}
UNTRACED |= {"_gradient_checkpointing_func", "_experts_implementation_internal", "_name_or_path", "architectures"}
UNTRACED |= {"_kernels_mode", "_require_grads_hook", "_require_grads_hooks"}


def structure(model: nn.Module) -> Hashable:
    """Equal for as long as a traced graph stays right: everything about the model but the values of its weights."""
    settings = tuple(
        (type(holder), *((name, _setting(item)) for name, item in vars(holder).items() if name not in UNTRACED))
        for holder in (*model.modules(), *_configs(model))
        if not depends_on_length(holder)  # it is not traced, and rewrites its own state
    )
    ties: dict[int, str] = {}
    tensors = tuple(
        (ties.setdefault(id(tensor), path), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        for path, tensor in sorted(named_tensors(model).items())  # a parametrization reorders them
    )
    return cast(Hashable, (settings, tensors))
