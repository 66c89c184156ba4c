"""`load`, `compile` and `explain`."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any, Literal

from accelerate.utils import extract_model_from_parallel
from transformers import GenerationMixin

from mixpass.compiler.programs import explain_model
from mixpass.compiler.report import Finding, Report
from mixpass.config import Options
from mixpass.errors import ConfigError, RequestError, UnsupportedModelError
from mixpass.generation.batch import generate_batch
from mixpass.generation.forward import forward
from mixpass.generation.generate import REPLACED_FORWARD, generate
from mixpass.generation.replaced_forward import interceptable, replaced_forward
from mixpass.hf import adapters
from mixpass.hf.model import REGISTRIES, model_device
from mixpass.hf.packed.other_quantizers import QuantizedElsewhere, naming_the_quantizer
from mixpass.hf.transformers_private import FULL_PRECISION_FORWARD, HOOK, UNHOOKED_FORWARD
from mixpass.ops.backends import BY_DEVICE
from mixpass.ops.offloaded import with_few_experts
from mixpass.runtime.engine import Engine
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.sharded import ShardedEngine
from mixpass.torch_private import COMPILED_CALL, NEWEST_TESTED, warn_if_untested

OPTION_NAMES = [option.name for option in dataclasses.fields(Options)]


# Attributes that a compiled model does not share with the model: the wrappers of its methods, and its own three.
OWN = {"forward", "generate", "generate_batch", UNHOOKED_FORWARD, FULL_PRECISION_FORWARD, HOOK, COMPILED_CALL}
OWN |= {"engine", "_uncompiled", "_inner"}


def _calls(item: Any, owner: Any) -> bool:
    """Whether `item` is a method of `owner`, or a partial that is bound to it."""
    if isinstance(item, functools.partial):
        return _calls(item.func, owner) or any(each is owner for each in item.args)
    return isinstance(item, MethodType) and item.__self__ is owner


class _OwnAttributes(dict[str, Any]):
    """The `__dict__` of a compiled model, from which accelerate pops its note when it takes mixed precision off."""

    def pop(self, name: str, *default: Any) -> Any:
        if name == FULL_PRECISION_FORWARD and name in vars(self["_uncompiled"]):
            extract_model_from_parallel(self["_uncompiled"], keep_fp32_wrapper=False)
        return super().pop(name, *default)


class Compiled:
    """A mixin before the model's class, which adds `engine`. Every other attribute lives on the model itself."""

    engine: Engine
    _uncompiled: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(fast)(config)` and `type(fast).from_pretrained(...)` make a plain model."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _compiled, (self._uncompiled, self.engine.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _compiled(copy.deepcopy(self._uncompiled, memo), self.engine.options)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        theirs = vars(own["_uncompiled"])
        if name in theirs and name not in OWN and (name not in own or name in REGISTRIES):
            return theirs[name]
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, item: Any) -> None:
        if name in OWN or name == "__class__" or _calls(item, self):
            return object.__setattr__(self, name, item)
        setattr(self._uncompiled, name, item)
        if name == "generation_config":  # A PeftModel has one beside its base model's.
            self.engine.model.generation_config = item
        if name not in REGISTRIES:
            vars(self).pop(name, None)
        return None

    def __delattr__(self, name: str) -> None:
        if name in OWN or name in vars(self):
            return object.__delattr__(self, name)
        return delattr(self._uncompiled, name)


def _generate_batch(fast: Any, *args: Any, **kwargs: Any) -> Any:
    if replaced_forward(fast):
        raise RequestError(f"generate_batch cannot serve {REPLACED_FORWARD}")
    return generate_batch(fast.engine, *args, **kwargs)


METHODS: dict[str, Callable[..., Any]] = {
    "forward": lambda self, *args, **kwargs: forward(self.engine, *args, **kwargs),
    "generate": lambda self, *args, **kwargs: generate(self.engine, replaced_forward(self), *args, **kwargs),
    "generate_batch": _generate_batch,
}


def _through_peft(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: adapters.run_method(self._uncompiled, self, self._inner, name, *args, **kwargs)


def _like(theirs: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method` with the signature of the model's own, which callers read to learn what they may pass."""
    like: Any = functools.wraps(theirs or method)(lambda *args, **kwargs: method(*args, **kwargs))
    like.__signature__ = inspect.signature(like)
    del like.__wrapped__  # accelerate follows it to the end when it unwraps a model, and would leave their method
    return like


def _save_pretrained(fast: Any, *args: Any, **kwargs: Any) -> None:
    from mixpass.hf.loading.saving import save_pretrained  # It brings all the loading machinery.

    theirs = functools.partial(type(fast._uncompiled).save_pretrained, fast)
    positional = inspect.signature(theirs).bind_partial(*args).arguments
    save_pretrained(fast, theirs, dict(**positional, **kwargs))


@functools.cache
def _compiled_class(base: Any, peft: bool) -> type:
    """A subclass with the name of `base`, since the name is what `save_pretrained` records and pipelines look up."""
    methods = {name: _through_peft(name) for name in METHODS} if peft else METHODS
    methods = methods | {"forward": interceptable(methods["forward"]), "save_pretrained": _save_pretrained}
    namespace: dict[str, Any] = {name: _like(getattr(base, name, None), method) for name, method in methods.items()}
    return type(base.__name__, (Compiled, base), {**namespace, "__module__": base.__module__, "__doc__": base.__doc__})


def _facade(model: Any, peft: bool, **own: Any) -> Any:
    base: Any = type(model)
    fast: Any = object.__new__(_compiled_class(base, peft))
    # nn.Module's own methods look for its registries in `__dict__`.
    registries = {name: vars(model)[name] for name in REGISTRIES}
    object.__setattr__(fast, "__dict__", _OwnAttributes(registries, _uncompiled=model, **own))
    return fast


def _compiled(model: Any, options: Options) -> Any:
    if adapters.is_peft_model(model):
        inner = _compiled(_language_model(model), options)
        return _facade(model, peft=True, engine=inner.engine, _inner=inner)
    with naming_the_quantizer(_language_model(model)), with_few_experts():
        runner = Runner(_language_model(model), options)
    return _facade(model, peft=False, engine=(ShardedEngine if runner.ranks else Engine)(runner))


def _original(model: Any) -> Any:
    return model._uncompiled if isinstance(model, Compiled) else model


def _language_model(model: Any) -> Any:
    for library in NEWEST_TESTED:
        warn_if_untested(library)
    model = _original(adapters.adapted_model(model) if adapters.is_peft_model(model) else model)
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:
        raise UnsupportedModelError(
            f"mixpass takes a decoder-only transformers model with a language-model head, as AutoModelForCausalLM "
            f"loads, not {type(model).__name__}"
        )
    return model


def _options(options: dict[str, Any]) -> Options:
    if unknown := sorted(options.keys() - OPTION_NAMES):
        raise ConfigError(f"unknown option {', '.join(unknown)}; the options are {', '.join(OPTION_NAMES)}")
    if options.get("split_decode_attn", True) is None:
        del options["split_decode_attn"]
    return Options(**options)


def compile(model: Any, **options: Any) -> Any:
    """A faster stand-in for `model`: an instance of its class, on the same parameters. `model` computes as before.

    `docs/options.md` lists the options. Raises ConfigError for an invalid one, and UnsupportedModelError, naming the
    layer and the reason, for a model that cannot be proved safe to rewrite.
    """
    chosen = _options(options)
    if vars(inner := _language_model(model)).get("is_quantized") is False:  # transformers has dequantized it.
        from mixpass.hf.loading.misread import check_fp8_blocks  # It brings all the loading machinery.

        check_fp8_blocks(inner)
    return _compiled(_original(model), chosen)


def load(
    name_or_folder: str | os.PathLike[str],
    weights: str | None = None,
    *,
    offload_experts: str | Literal[False] = "auto",
    max_expert_memory: int | str | None = None,
    **keywords: Any,
) -> Any:
    """Loads a checkpoint and compiles it. Weights that are stored in FP8, FP4, INT4 or INT8 stay packed.

    `weights="int8"` or `"int4"` packs the others as they load. `offload_experts` keeps the experts on "disk" or on the
    "cpu", with at most `max_expert_memory` of them in memory; "auto" does so if the model does not fit. `keywords` are
    the options of `compile`, and the keywords of `from_pretrained`. See `docs/weights.md` and `docs/offloading.md`.
    """
    from mixpass.hf.loading.pretrained import load_model  # `compile` needs none of transformers' loading machinery

    options = _options({name: keywords.pop(name) for name in OPTION_NAMES if name in keywords})
    keywords |= {"offload_experts": offload_experts, "max_expert_memory": max_expert_memory}
    return _compiled(load_model(name_or_folder, weights, options.backend, **keywords), options)


def explain(model: Any, passes: bool = False, dump: str | os.PathLike[str] | None = None, **options: Any) -> Report:
    """What matched in each layer, or why it was refused. Print the result.

    `passes` adds each pass's matches, time and graph, and `dump` also writes those graphs to a folder. `options` are
    `backend` and `custom_passes`, the two that decide the graph; a compiled model brings its own.
    """
    if unknown := sorted(options.keys() - {"backend", "custom_passes"}):
        raise ConfigError(f"explain takes the options backend and custom_passes, not {', '.join(unknown)}")
    if isinstance(passes, list | tuple):
        raise ConfigError("passes is True or False; passes of your own go in custom_passes")
    chosen = dataclasses.replace(model.engine.options if isinstance(model, Compiled) else Options(), **options)
    model = _language_model(model)
    backend = BY_DEVICE.get(model_device(model).type, "reference") if chosen.backend == "auto" else chosen.backend
    if dump is not None:
        Path(dump).mkdir(parents=True, exist_ok=True)
    adapters.settle_adapters(model)
    try:
        with naming_the_quantizer(model):
            report = explain_model(model, backend, chosen.custom_passes, passes or dump is not None)
    except QuantizedElsewhere as refused:
        return Report([Finding(refused.path, reason=refused.reason)])
    if dump is not None:
        for earlier in Path(dump).glob("[0-9][0-9]_*.txt"):  # With a pass more or less, their numbers differ.
            if b" = placeholder(" in earlier.read_bytes():
                earlier.unlink()
        for number, each in enumerate(report.passes):
            Path(dump, f"{number:02}_{each.name}.txt").write_text(f"{each.graph}\n")
    return report
