"""Where each module of a model computes and where its weights are kept, as accelerate's hooks have it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixpass.errors import UnsupportedModelError
from mixpass.hf.transformers_private import HOOK, UNHOOKED_FORWARD
from mixpass.hf.wrappers import home_of


@dataclass(frozen=True, eq=False)
class Offloaded:
    """A weight that is offloaded to disk or to the host's memory. Calling it reads the weight onto a device."""

    store: Mapping[str, Tensor]
    name: str
    dtype: torch.dtype

    def __call__(self, device: torch.device) -> Tensor:
        return self.store[self.name].detach().to(device, self.dtype).contiguous()


def _hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """accelerate's hooks on the module, in two lists: those that only move tensors, and the others."""
    if (hook := vars(module).get(HOOK)) is None:
        return [], []
    library, hooks = sys.modules["accelerate.hooks"], [hook]
    while any(type(each) is library.SequentialHook for each in hooks):
        hooks = [part for each in hooks for part in (each.hooks if type(each) is library.SequentialHook else [each])]
    moving = [each for each in hooks if type(each) is library.AlignDevicesHook]
    return moving, [each for each in hooks if each not in moving]


def moving_hooks(module: nn.Module) -> list[Any]:
    return _hooks(module)[0]


def _offloaded_by(hook: Any, module: nn.Module, path: str) -> dict[str, Offloaded]:
    from accelerate.utils import named_module_tensors

    tensors = named_module_tensors(module, hook.offload_buffers, hook.place_submodules, remove_non_persistent=True)
    return {f"{path}.{name}".lstrip("."): Offloaded(hook.weights_map, name, tensor.dtype) for name, tensor in tensors}


@dataclass(frozen=True)
class Placement:
    """`main` takes the inputs. `devices` has the modules that compute elsewhere, and `offloaded` weights, by path."""

    main: torch.device
    devices: dict[str, torch.device]
    offloaded: dict[str, Offloaded]

    @property
    def in_one_place(self) -> bool:
        return not (self.devices or self.offloaded)


def offloaded_weights(modules: Mapping[str, nn.Module]) -> dict[str, Offloaded]:
    """The offloaded weights by path, going by the hooks: during a forward they are not on the meta device."""
    offloaded: dict[str, Offloaded] = {}
    for path, module in modules.items():
        for hook in moving_hooks(module):
            offloaded |= _offloaded_by(hook, module, path) if hook.offload else {}
    return offloaded


def offloads_experts(model: nn.Module) -> bool:
    """Whether `load` left its experts on the host or on disk. Only the ops that multiply by them know more."""
    return hasattr(model, "offloaded_layers")


def execution_devices(modules: Mapping[str, nn.Module]) -> dict[str, torch.device]:
    """The device that each hooked module computes on, by path. A module with no hook takes its parent's."""
    devices: dict[str, torch.device] = {}
    for path, module in modules.items():
        named = [hook.execution_device for hook in moving_hooks(module) if hook.execution_device is not None]
        if named:
            devices[path] = torch.empty(0, device=named[-1]).device  # resolves "cuda" and 0 alike
        elif (parent := path.rpartition(".")[0]) in devices:
            devices[path] = devices[parent]
    return devices


def placement_of(model: nn.Module) -> Placement:
    modules = dict(model.named_modules(remove_duplicate=False))
    devices, offloaded = execution_devices(modules), offloaded_weights(modules)
    places: dict[torch.device, str] = {}
    unmoved = set()  # devices to which no hook brings a module's inputs
    for path, parameter in model.named_parameters():
        hooked = devices.get(path.rpartition(".")[0])
        places.setdefault(hooked or parameter.device, path)
        if path not in offloaded and parameter.device.type != (hooked or parameter.device).type:
            places.setdefault(parameter.device, path)
        unmoved |= set() if hooked else {parameter.device}
    kinds = {device.type for device in places}
    if len(kinds) != 1 or "meta" in kinds or len(unmoved) > 1:
        listed = ", ".join(f"{path} is on {device}" for device, path in places.items()) or "it has no weights"
        raise UnsupportedModelError(
            f"mixpass needs a model on one device, or loaded with a device_map on devices of one kind: {listed}"
        )
    main = next(iter(places))
    return Placement(main, {path: device for path, device in devices.items() if device != main}, offloaded)


def drop_moving_hooks(model: nn.Module) -> None:
    """Removes the hooks that move tensors from a borrowed model, which is traced as if on one device."""
    for module in model.modules():
        moving, others = _hooks(module)
        if not moving:
            continue
        state = vars(module)
        state[HOOK] = sys.modules["accelerate.hooks"].SequentialHook(*others)
        if not others and home_of(state["forward"]) == "accelerate.hooks":
            # The layer must compare equal to one that never had a hook.
            state["forward"], _ = state.pop(UNHOOKED_FORWARD), state.pop(HOOK)
            if state["forward"] == type(module).forward.__get__(module):
                del state["forward"]
