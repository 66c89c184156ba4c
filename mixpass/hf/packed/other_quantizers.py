"""Models that another library has quantised: transformers' FP8 modules are read in place, and others may be refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.hf import transformers_private
from mixpass.hf.packed.modules import PackedModule, experts_forward
from mixpass.hf.packed.tensor import TRACED, PackedTensor
from mixpass.kernels.weights import GROUP, Packed, WeightFormat
from mixpass.torch_private import parameters_of, shallow_copy

ADVICE = (
    "mixpass.load(name_or_folder) keeps FP8, FP4 and compressed-tensors' INT4 and INT8 checkpoints packed, and with "
    'weights="int4" or "int8" it packs a plain one'
)


class QuantizedElsewhere(UnsupportedModelError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"mixpass cannot rewrite this model:\n  {self.path}: {self.reason}"


def _fp8_weights(module: nn.Module) -> list[str]:
    held = parameters_of(module)
    scaled = [name for name, w in held.items() if f"{name}_scale_inv" in held and w is not None and w.itemsize == 1]
    known = scaled and isinstance(module, transformers_private.FP8Linear | transformers_private.FP8Experts)
    return scaled if known else []


def _packed(module: Any, name: str) -> Packed:
    codes, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if not codes.is_floating_point():
        return Packed(codes, scales, WeightFormat("e2m1", (1, GROUP), scales.dtype))
    (outputs, inputs), parts = codes.shape[-2:], 2 if name == "gate_up_proj" else 1
    height, width = module.block_size or (outputs // parts, inputs)
    form = WeightFormat("e4m3", (height, width), scales.dtype, parts)
    if scales.ndim and scales.shape[-2:] != form.scale_shape(outputs, inputs):
        form = WeightFormat("e4m3", (height, width), scales.dtype)
    return Packed(codes, scales if scales.ndim else scales.view(1, 1), form)


@dataclass(frozen=True)
class _PackedForward:
    """Runs an FP8 module on mixpass's kernels. All instances compare equal, so identical layers stay identical."""

    module: Any = field(compare=False)
    backend: str

    def __call__(self, x: Tensor, *routing: Tensor) -> Tensor:
        module = self.module
        weights = {name: PackedTensor(_packed(module, name), x.dtype, self.backend) for name in _fp8_weights(module)}
        clone = shallow_copy(module, parameters=parameters_of(module) | weights)
        return experts_forward(clone, x, *routing) if routing else type(clone).forward(clone, x)


def use_packed_ops(model: nn.Module, traced: bool) -> None:
    """Sets the ops that a borrowed model uses on packed weights. The FP8 modules' own kernels cannot be traced."""
    for module in model.modules():
        if isinstance(module, PackedModule) and traced:
            module.weight_backend = TRACED
        elif _fp8_weights(module):
            module.forward = _PackedForward(module, TRACED if traced else "reference")


def _quantizer_of(module: nn.Module) -> str | None:
    if "quantization_scheme" in vars(module):
        return "compressed-tensors"
    packages = (type(item).__module__.partition(".")[0] for item in (module, *parameters_of(module).values()))
    return next((package for package in packages if package in ("bitsandbytes", "torchao")), None)


@contextmanager
def naming_the_quantizer(model: Any) -> Iterator[None]:
    """Wraps compilation. If another library has quantised the model, a failure becomes a refusal that names it."""
    found = {
        library: path for path, module in reversed(list(model.named_modules())) if (library := _quantizer_of(module))
    }
    # These two rewrite the model's weights in its first forward (bitsandbytes on a CPU), and a trace must not.
    for library in found.keys() & {"compressed-tensors", "bitsandbytes"}:
        raise QuantizedElsewhere(found[library], f"it is quantised by {library}. {ADVICE}")
    method = getattr(model, "quantization_method", None)
    library = next(iter(found), getattr(method, "value", method))
    try:
        yield
    except Exception as error:
        if library in (None, "fp8", "mixpass") or isinstance(error, ConfigError | torch.OutOfMemoryError):
            raise
        raise UnsupportedModelError(f"{error}\nThe model's weights are quantised by {library}. {ADVICE}") from error
