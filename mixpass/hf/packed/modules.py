"""Modules that hold packed weights. Each keeps its class's code, and reads `self.weight` as a `PackedTensor`."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mixpass.errors import MixpassError
from mixpass.hf import transformers_private
from mixpass.hf.packed.tensor import FROZEN, PackedTensor, Routed
from mixpass.kernels.weights import Packed, WeightFormat

CODES, SCALES = "_packed", "_scale"  # the suffixes of a packed weight's two parameters, as in compressed-tensors
RAW_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # `model.to(dtype)` leaves integers alone


def _caller() -> str:
    """The name of the Python module that called into this one, directly or through `copy`."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in names if name not in (__name__, "copy")), "")


class PackedModule(nn.Module):
    """Goes in front of a module's class. The name of each packed weight stays behind as an empty buffer."""

    weight_formats: dict[str, str]
    weight_dtype: torch.dtype
    weight_backend: str
    _is_hf_initialized = _hf_quantized_needs_local_tp = True

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("weight_formats", ()) or name not in self._buffers:
            return super().__getattr__(name)
        form = WeightFormat.parse(self.weight_formats[name])
        packed = Packed(getattr(self, name + CODES), getattr(self, name + SCALES), form)
        return PackedTensor(packed, self.weight_dtype, self.weight_backend)

    def __setattr__(self, name: str, item: Any) -> None:
        if name in vars(self).get("weight_formats", ()) and name in self._buffers:
            raise MixpassError(FROZEN)
        super().__setattr__(name, item)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if _caller() == "peft.utils.other":  # It copies each of `modules_to_save` in order to train all of it.
            return self._widened().__reduce_ex__(protocol)
        return _blank, (type(self).__bases__[1],), vars(self)

    def _widened(self) -> nn.Module:
        plain: nn.Module = object.__new__(type(self).__bases__[1])
        vars(plain).update(vars(self), _parameters=dict(self._parameters), _buffers=dict(self._buffers))
        for name in vars(plain).pop("weight_formats"):
            del plain._buffers[name], plain._parameters[name + CODES], plain._parameters[name + SCALES]
            plain._parameters[name] = nn.Parameter(getattr(self, name).widened())
        return plain

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.weight_dtype = function(torch.empty(0, dtype=self.weight_dtype)).dtype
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
    """transformers' batched forward, in which a packed weight is never gathered or widened."""
    return transformers_private.batched_mm_experts_forward(_WithRoutedWeights(module), *args, **kwargs)


class PackedExperts(PackedModule):
    """PEFT finds experts among a module's own parameters, and adapts them by a parametrization in each forward."""

    forward = experts_forward

    def named_parameters(self, prefix: str = "", recurse: bool = True, *args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from super().named_parameters(prefix, recurse, *args, **kwargs)
        # accelerate asks in the same way, but for tensors that it can move.
        if not recurse and _caller().startswith("peft."):
            yield from ((f"{prefix}.{name}".lstrip("."), getattr(self, name)) for name in self.weight_formats)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """A parametrization that is removed puts the weight back this way."""
        if name in vars(self).get("weight_formats", ()):
            self._buffers[name] = None
        else:
            super().register_buffer(name, tensor, persistent)


def holds_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' convention for experts, with weights [experts, out, in]."""
    return vars(module).get("is_transposed") is False


@functools.cache
def _packed_class(base: type) -> type:
    return type(f"Packed{base.__name__}", (PackedModule if issubclass(base, nn.Linear) else PackedExperts, base), {})


def _blank(base: type) -> Any:
    return object.__new__(_packed_class(base))


def make_packed(module: Any, name: str, form: WeightFormat, backend: str) -> None:
    """Replaces the parameter of a module that is yet to be loaded with empty codes and scales."""
    plain = module._parameters.pop(name)
    if not isinstance(module, PackedModule):
        module.__class__ = _packed_class(module.__class__)
        module.weight_formats, module.weight_dtype, module.weight_backend = {}, plain.dtype, backend
    module.weight_formats[name], module._buffers[name] = str(form), None
    *stack, outputs, inputs = plain.shape
    codes = plain.new_empty(*stack, outputs, inputs // form.per_byte, dtype=torch.uint8)
    scales = plain.new_empty(*stack, *form.scale_shape(outputs, inputs), dtype=RAW_BITS[form.scale_dtype.itemsize])
    for suffix, tensor in (CODES, codes), (SCALES, scales):
        module.register_parameter(name + suffix, nn.Parameter(tensor, requires_grad=False))


def frozen_paths(modules: dict[str, nn.Module]) -> set[str]:
    """Those of the codes and scales, whose values nothing changes."""
    return {
        f"{path}.{name}{suffix}".lstrip(".")
        for path, module in modules.items()
        if isinstance(module, PackedModule)
        for name in module.weight_formats
        for suffix in (CODES, SCALES)
    }
