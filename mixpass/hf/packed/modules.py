"""Modules that hold packed weights. Each keeps its class's code, and reads `self.weight` as a `PackedTensor`."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mixpass.errors import MixpassError
from mixpass.hf import transformers_private
from mixpass.hf.packed.layout import in_a_temporary_file, rearranged, wants_interleaving
from mixpass.hf.packed.tensor import FROZEN, PackedTensor, Routed
from mixpass.hf.placement import moving_hooks, offloaded_weights
from mixpass.hf.transformers_private import HOOK, UNHOOKED_FORWARD
from mixpass.kernels.weights import Packed, WeightFormat
from mixpass.ops.offloaded import OFFLOADED, Offloaded, described
from mixpass.torch_private import buffers_of, parameters_of

CODES, SCALES = "_packed", "_scale"  # the suffixes of a packed weight's two parameters, as in compressed-tensors
RAW_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # `model.to(dtype)` leaves integers alone


class PackedModule(nn.Module):
    """A mixin for a module's class. A packed weight's name stays as a None buffer, which parametrizations need."""

    weight_formats: dict[str, str]
    weight_dtype: torch.dtype
    weight_backend: str
    _is_hf_initialized = _hf_quantized_needs_local_tp = True

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("weight_formats", ()) or name not in buffers_of(self):
            return super().__getattr__(name)
        return PackedTensor(self.packed_weight(name), self.weight_dtype, self.weight_backend)

    def packed_weight(self, name: str) -> Packed | Offloaded:
        return described(getattr(self, name + CODES), getattr(self, name + SCALES), self.weight_formats[name])

    @torch.inference_mode(False)
    @torch.no_grad()
    def arrange_for(self, device: torch.device | None = None) -> None:
        """Gives its weights the layout for a device, by default their own. Whoever holds the old tensors keeps them."""
        for name in self.weight_formats:
            if isinstance(old := self.packed_weight(name), Offloaded):
                continue
            if (new := rearranged(old, wants_interleaving(device or old.codes.device, self.weight_dtype))) is not old:
                codes, scales = (nn.Parameter(each, requires_grad=False) for each in (new.codes, new.scales))
                parameters_of(self).update({name + CODES: codes, name + SCALES: scales})

    def _load_from_state_dict(self, state_dict: Any, prefix: Any, *args: Any, **kwargs: Any) -> None:
        for name in self.weight_formats:
            own, keys = self.packed_weight(name), (prefix + name + CODES, prefix + name + SCALES)
            if isinstance(own, Offloaded):
                if prefix + name in state_dict or not torch.equal(state_dict.get(keys[0], own.codes), own.codes):
                    raise MixpassError(f"{prefix}{name} is offloaded, and stays as the checkpoint has it")
                continue
            if own.can_interleave and (keys[0] in state_dict) != (keys[1] in state_dict):
                raise MixpassError(f"{' and '.join(keys)} must be loaded together: the codes show the scales' layout")
            if keys[0] in state_dict and keys[1] in state_dict:
                given = Packed(state_dict[keys[0]], state_dict[keys[1]], own.format)
                state_dict.update(zip(keys, rearranged(given, own.interleaved), strict=False))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, item: Any) -> None:
        if name in vars(self).get("weight_formats", ()) and name in buffers_of(self):
            raise MixpassError(FROZEN)
        super().__setattr__(name, item)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy of a model, or of its list of layers, stays packed. A layer alone is plain, so that it can train."""
        in_a_model = any(isinstance(each, PreTrainedModel | nn.ModuleList) for each in memo.values())
        clone: nn.Module = object.__new__(type(self) if in_a_model else type(self).__bases__[1])
        memo[id(self)] = clone
        vars(clone).update(copy.deepcopy(vars(self), memo))
        for name in () if in_a_model else vars(clone).pop("weight_formats"):
            for each in name, name + CODES, name + SCALES:
                delattr(clone, each)
            clone.register_parameter(name, nn.Parameter(getattr(self, name).dequantized()))
        return clone

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = function(torch.empty(0, dtype=self.weight_dtype))
        self.weight_dtype = moved.dtype
        if not moved.is_cpu:
            self.arrange_for(moved.device)
        return super()._apply(function, recurse)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), *self.weight_formats.values()]))


class _WithRoutedWeights:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        item = getattr(self._module, name)
        return Routed(item) if isinstance(item, PackedTensor) else item


def experts_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """transformers' batched MoE forward, in which a packed weight is never gathered or dequantized."""
    return transformers_private.batched_mm_experts_forward(_WithRoutedWeights(module), *args, **kwargs)


class PackedExperts(PackedModule):
    """Packed MoE weights. PEFT finds them among the module's own parameters, and parametrizes them in each forward."""

    forward = experts_forward

    def named_parameters(self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Without `recurse`, the packed weights are listed too, after their codes and scales."""
        stored = list(super().named_parameters(prefix, recurse, *args, **kwargs))
        yield from stored
        # They cannot be sharded or moved themselves, so they are left out while the module is being loaded or hooked.
        placed = HOOK in vars(self) or not (UNHOOKED_FORWARD in vars(self) or any(each.is_meta for _, each in stored))
        if placed and not recurse:
            yield from ((f"{prefix}.{name}".lstrip("."), getattr(self, name)) for name in self.weight_formats)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (each for _, each in super().named_parameters(recurse=recurse))

    def __setattr__(self, name: str, item: Any) -> None:
        super().__setattr__(name, item)
        for hook in moving_hooks(self) if name == HOOK else ():
            hook.place_submodules = True  # It then offloads the stored tensors only.

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Removing a parametrization registers the weight as a buffer again, where only its name must stay."""
        if name in vars(self).get("weight_formats", ()):
            buffers_of(self)[name] = None
        else:
            super().register_buffer(name, tensor, persistent)


def holds_experts(module: nn.Module) -> bool:
    """Whether the module follows transformers' convention for experts, with weights [experts, out, in]."""
    return vars(module).get("is_transposed") is False


@functools.cache
def _packed_class(base: type) -> type:
    return type(f"Packed{base.__name__}", (PackedModule if issubclass(base, nn.Linear) else PackedExperts, base), {})


def _blank(base: type) -> Any:
    return object.__new__(_packed_class(base))


def _replace_weight(module: Any, name: str, form: str, backend: str, codes: Tensor, scales: Tensor) -> None:
    plain = parameters_of(module).pop(name, None)
    if not isinstance(module, PackedModule):
        module.__class__ = _packed_class(module.__class__)
        module.weight_formats, module.weight_dtype, module.weight_backend = {}, plain.dtype, backend
    module.weight_formats[name], buffers_of(module)[name] = form, None
    for suffix, tensor in (CODES, codes), (SCALES, scales):
        module.register_parameter(name + suffix, nn.Parameter(tensor, requires_grad=False))


def make_packed(module: Any, name: str, form: WeightFormat, backend: str) -> None:
    """Replaces the parameter of a module that is yet to be loaded with empty codes and scales."""
    *stack, outputs, inputs = (plain := parameters_of(module)[name]).shape
    codes = plain.new_empty(*stack, outputs, inputs // form.per_byte, dtype=torch.uint8)
    scales = plain.new_empty(*stack, *form.scale_shape(outputs, inputs), dtype=RAW_BITS[form.scale_dtype.itemsize])
    _replace_weight(module, name, str(form), backend, codes, scales)


def make_offloaded(module: Any, name: str, shape: tuple[int, ...], backend: str) -> None:
    """Likewise for plain or packed experts that will stay out of the module."""
    experts, outputs, inputs = shape
    keys, numbers = (torch.empty(experts, dtype=torch.int64, device="meta") for _ in range(2))
    _replace_weight(module, name, f"{OFFLOADED} {outputs} {inputs}", backend, keys, numbers)


def arrange_weights(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.arrange_for()


@torch.no_grad()
def row_major_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` to save. transformers holds all of it at once, so what is converted waits in temporary files."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    offloaded, cpu = offloaded_weights(modules), torch.device("cpu")
    for path, module in modules.items():
        for name in module.weight_formats if isinstance(module, PackedModule) else ():
            if isinstance(weight := module.packed_weight(name), Packed) and weight.interleaved:
                keys = f"{path}.{name}{CODES}", f"{path}.{name}{SCALES}"
                codes, scales = (offloaded[key](cpu) if key in offloaded else state[key] for key in keys)
                codes, scales, _ = rearranged(Packed(codes, scales, weight.format), False)
                for key, tensor in zip(keys, (codes, scales), strict=True):
                    state[key] = in_a_temporary_file(tensor) if type(tensor) is Tensor and tensor.is_cpu else tensor
    return state


def frozen_paths(modules: dict[str, nn.Module]) -> set[str]:
    """The paths of all packed weights' codes and scales. Nothing writes to these tensors."""
    return {
        f"{path}.{name}{suffix}".lstrip(".")
        for path, module in modules.items()
        if isinstance(module, PackedModule)
        for name in module.weight_formats
        for suffix in (CODES, SCALES)
    }


def plain_shapes(model: nn.Module) -> dict[str, list[int]]:
    """The shapes that its `state_dict` would have if nothing were packed."""
    modules = dict(model.named_modules(remove_duplicate=False))
    frozen = frozen_paths(modules)
    shapes = {path: list(getattr(each, "shape", ())) for path, each in model.state_dict().items() if path not in frozen}
    for path, module in modules.items():
        for name in module.weight_formats if isinstance(module, PackedModule) else ():
            shapes[f"{path}.{name}"] = list(module.packed_weight(name).shape)
    return shapes
