"""PEFT adapters. Their layers are traced like any other module. This handles the PeftModel around them."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mixpass.errors import RequestError, UnsupportedModelError
from mixpass.hf.transformers_private import ACTIVATE_LORA, ADAPTERS_DISABLED
from mixpass.torch_private import children_of, shallow_copy


def is_peft_model(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def _obstacle(model: Any, config: Any) -> str | None:
    if config.is_prompt_learning:
        return "is prompt learning, which puts virtual tokens in front of each prompt"
    if getattr(config, "alora_invocation_tokens", None):
        return "is an activated LoRA, which applies to some of a prompt's tokens only"
    plain = type(model.base_model).forward is sys.modules["peft.tuners.tuners_utils"].BaseTuner.forward
    return None if plain or config.peft_type == "ADALORA" else "does work of its own around the model's forward"


def adapted_model(model: Any) -> Any:
    """The transformers model inside a PeftModel, if running that alone applies the adapters."""
    for name, config in model.peft_config.items():
        if obstacle := _obstacle(model, config):
            raise UnsupportedModelError(
                f"mixpass cannot serve the adapter {name!r}: {config.peft_type.value} {obstacle}. Generate with the "
                "PeftModel itself, or use an adapter that only changes layers, such as LoRA."
            )
    return model.get_base_model()


def _with_child(module: nn.Module, name: str, child: nn.Module) -> Any:
    return shallow_copy(module, modules={**children_of(module), name: child})


def run_method(model: Any, fast: Any, inner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """PEFT's own method, on a stand-in for `model` that wraps the compiled `inner`."""
    adapted_model(model)
    if kwargs.get("adapter_names") is not None:
        raise RequestError(
            "mixpass cannot serve adapter_names, which gives each row its own adapter: the rows of a step share their "
            "weights. Group the rows by adapter, and call set_adapter before each group."
        )
    host = _with_child(model, "base_model", _with_child(model.base_model, "model", inner))
    inner.generation_config = host.generation_config = fast.generation_config
    return getattr(host, name)(*args, **kwargs)


def settle_adapters(model: nn.Module) -> None:
    """A merged layer that is disabled unmerges itself in its next forward. That must not be the traced one."""
    for module in model.modules() if "peft" in sys.modules else ():
        if vars(module).get(ADAPTERS_DISABLED) and vars(module).get("merged_adapters"):
            module.unmerge()  # type: ignore[operator]


@contextmanager
def _with_deltas(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    layer, weight = wrapper.get_base_layer(), wrapper.get_param()
    for adapter in (adapter for adapter in adapters if adapter in wrapper.lora_A):
        if weight.dtype.itemsize == 1:
            raise RuntimeError("its LoRA would be added to FP8 codes without their scales; load it with mixpass.load")
        if weight.ndim == 3:
            left, right, scale = wrapper.get_delta_factors(adapter)
            weight = torch.baddbmm(weight, left, right, alpha=scale)
        else:
            weight = (weight + wrapper.get_delta_weight(adapter)).to(weight.dtype)
    vars(layer)[wrapper.parameter_name] = weight
    yield
    del vars(layer)[wrapper.parameter_name]


def use_traceable_adapters(model: nn.Module) -> None:
    """LoRA on a bare parameter, such as the experts', registers a parametrization in each forward, which no tracer
    can follow. A borrowed model adds the same update to the weight instead, and `split_low_rank` takes it out again."""
    for module in model.modules():
        if hasattr(type(module), ACTIVATE_LORA):
            vars(module)[ACTIVATE_LORA] = functools.partial(_with_deltas, module)
