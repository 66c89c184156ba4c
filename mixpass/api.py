"""`compile` and `explain`."""

import copy
import dataclasses
import functools
from typing import Any

from transformers import GenerationMixin

from mixpass.compiler.programs import explain_model
from mixpass.compiler.report import Report
from mixpass.config import Options
from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.forward import forward
from mixpass.generation.batch import generate_batch
from mixpass.generation.generate import generate
from mixpass.runtime.engine import Engine
from mixpass.runtime.runner import Runner


class Compiled:
    """Goes in front of the model's class. The instance shares the model's modules, and adds `engine`."""

    engine: Engine

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _compiled, (self.engine.runner.model, self.engine.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _compiled(copy.deepcopy(self.engine.runner.model, memo), self.engine.options)

    def train(self, mode: bool = True) -> Any:
        self.engine.runner.model.train(mode)
        return super().train(mode)  # type: ignore[misc]


@functools.cache
def _compiled_class(base: Any) -> type:
    """It passes for `base` by name too, which is what `save_pretrained` records and pipelines look up."""
    methods = {
        "forward": lambda self, *args, **kwargs: forward(self.engine, *args, **kwargs),
        "generate": lambda self, *args, **kwargs: generate(self, self.engine, *args, **kwargs),
        "generate_batch": lambda self, *args, **kwargs: generate_batch(self, self.engine, *args, **kwargs),
    }
    # Callers read these signatures to learn what they may pass.
    namespace = {name: functools.wraps(getattr(base, name))(method) for name, method in methods.items()}
    return type(base.__name__, (Compiled, base), {**namespace, "__module__": base.__module__, "__doc__": base.__doc__})


def _compiled(model: Any, options: Options) -> Any:
    fast = object.__new__(_compiled_class(type(model)))
    own = {
        name: item for name, item in vars(model).items() if name not in ("forward", "generate", "_compiled_call_impl")
    }
    vars(fast).update(own, engine=Engine(Runner(model, options)))
    return fast


def _original(model: Any) -> Any:
    if isinstance(model, Compiled):
        return model.engine.runner.model
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:
        raise UnsupportedModelError(
            f"mixpass takes a decoder-only transformers model with a language-model head, as AutoModelForCausalLM "
            f"loads, not {type(model).__name__}"
        )
    return model


def compile(model: Any, **options: Any) -> Any:
    """A faster twin of `model`: an instance of its class, on the same parameters. `model` is left as it was.

    `docs/options.md` lists the options. Raises ConfigError for an invalid one, and UnsupportedModelError, naming the
    layer and the reason, for a model that cannot be proved safe to rewrite.
    """
    known = [option.name for option in dataclasses.fields(Options)]
    if unknown := sorted(options.keys() - known):
        raise ConfigError(f"unknown option {', '.join(unknown)}; the options are {', '.join(known)}")
    if options.get("split_decode_attn", True) is None:
        del options["split_decode_attn"]
    settings = Options(**options)
    return _compiled(_original(model), settings)


def explain(model: Any) -> Report:
    """What matched in each layer, or why it was refused. Print the result."""
    return explain_model(_original(model))
