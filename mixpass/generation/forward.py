"""`fast(...)`: logits for whole sequences, through the split op on a cache that is never quantised."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from mixpass.errors import RequestError, warn_caller
from mixpass.hf.fingerprint import forward_hooks
from mixpass.hf.model import embedding_shape
from mixpass.hf.transformers_private import HOOK
from mixpass.runtime.engine import Engine
from mixpass.runtime.scoring import TokenSpan

SERVED = {"input_ids", "attention_mask", "position_ids", "logits_to_keep"}
CACHE_NAMES = ("cache", "past_key_values")
# These ask for training or for the caller's own cache, so the model's own forward is what the caller expects.
EXPECTED_ON_THE_MODEL = {"labels", "output_router_logits", "use_cache", *CACHE_NAMES}
OUTPUT_SWITCHES = ("output_hidden_states", "output_attentions", "output_router_logits")
SWITCHES = {"use_cache", *OUTPUT_SWITCHES}  # False asks for nothing here, unlike `is_causal=False`
READING_A_CACHE = "the first read of a returned cache, which runs the model"


class DeferredCache(DynamicCache):
    """The cache that a forward returns unasked. The model's own forward fills it, if anything ever looks at it."""

    def __init__(self, fill: Callable[[], Any]) -> None:
        self._fill = fill

    def _become_real(self) -> None:
        with torch.no_grad():
            real = self._fill()
        self.__class__, self.__dict__ = type(real), vars(real)

    def __getattr__(self, name: str) -> Any:
        if "_fill" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        self._become_real()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_real()
        return self.__reduce_ex__(protocol)


def refuse_meta(input_ids: Tensor) -> None:
    if input_ids.is_meta:
        raise RequestError(
            'input_ids is on "meta", which is the `device` of a model whose first weight is offloaded: leave the '
            "inputs where they are, or send them to `model.engine.device`"
        )


def _given(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that ask for something, the config's defaults among them."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    named = {name: getattr(model.config, name, None) for name in OUTPUT_SWITCHES}
    named |= dict(zip(names, args, strict=False)) | kwargs
    named.pop("return_dict", None)
    return {name: item for name, item in named.items() if not (item is None or (item is False and name in SWITCHES))}


def _rows(input_ids: Tensor, mask: Any, position_ids: Any) -> list[TokenSpan] | None:
    """Each row's tokens, or None unless the mask is plain padding and the positions count up in ones."""
    columns = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    mask = torch.ones_like(input_ids) if mask is None else mask
    position_ids = columns if position_ids is None else position_ids
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape or position_ids.shape != input_ids.shape:
        return None
    kept = mask != 0
    starts = kept.int().argmax(dim=1, keepdim=True)
    ends, shifts = starts + kept.sum(dim=1, keepdim=True), position_ids.gather(1, starts)
    counted = (position_ids == columns - starts + shifts) | ~kept
    if not (counted.all() and torch.equal(kept, (columns >= starts) & (columns < ends))):
        return None
    return [TokenSpan(*row) for row in torch.cat([starts, ends, shifts], dim=1).tolist()]


def _unserved(model: Any, given: dict[str, Any]) -> str | None:
    if forward_hooks(model):  # The program has them built in, and calling the compiled model runs them too.
        return "a hook on the model's root"
    if extra := sorted(given.keys() - SERVED):
        return ", ".join(extra)
    return None if isinstance(given.get("logits_to_keep", 0), int) else "a tensor for logits_to_keep"


def forward(engine: Engine, *args: Any, **kwargs: Any) -> Any:
    model = engine.model
    given = _given(model, args, kwargs)
    trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in model.parameters())
    tokens = given.get("input_ids", given.get("inputs_embeds"))
    if trains or model.training or (torch.is_grad_enabled() and getattr(tokens, "requires_grad", False)):
        return model.forward(*args, **kwargs)
    if given.keys() & EXPECTED_ON_THE_MODEL:
        return engine.in_segments(tokens).forward(*args, **kwargs)
    if not (unserved := _unserved(model, given)):
        input_ids = given.get("input_ids")
        if (
            not isinstance(input_ids, Tensor)
            or input_ids.ndim != 2
            or input_ids.is_floating_point()
            or not input_ids.numel()
        ):
            raise RequestError("input_ids must be a tensor of whole numbers, of shape [batch, length] and not empty")
        refuse_meta(input_ids)
        rows = _rows(input_ids, given.get("attention_mask"), given.get("position_ids"))
        unserved = None if rows else "a mask or positions other than those of padded sequences"
    if unserved:
        warn_caller(f"mixpass cannot serve {unserved}, so this call runs the model's own forward")
        return engine.in_segments(tokens).forward(*args, **kwargs)
    assert isinstance(input_ids, Tensor) and rows
    vocabulary = embedding_shape(model)[0]
    if not 0 <= input_ids.min() <= input_ids.max() < vocabulary:
        raise RequestError(f"input_ids holds an id outside the vocabulary of {vocabulary}")
    if given.get("logits_to_keep", 0) < 0:
        raise RequestError(f"logits_to_keep must not be negative, and is {given['logits_to_keep']}")
    width = input_ids.shape[1]
    length = int(given["position_ids"].max()) + 1 if "position_ids" in given else None
    logits = engine.logits(input_ids, rows, min(given.get("logits_to_keep", 0) or width, width), length)
    if hasattr(model, HOOK):
        logits = logits.to(input_ids.device)  # as accelerate does
    output = _output_type(model)(logits=logits, **_deferred_cache(engine, given, kwargs))
    return output if kwargs.get("return_dict", model.config.return_dict) is not False else output.to_tuple()


def _output_type(model: Any) -> Any:
    annotation = inspect.signature(type(model).forward).return_annotation
    options = (option for option in typing.get_args(annotation) or [annotation] if dataclasses.is_dataclass(option))
    return next(options, CausalLMOutputWithPast)


def _deferred_cache(engine: Engine, given: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    model, ranks = engine.model, engine.ranks
    if kwargs.get("use_cache") is False or not getattr(model.config.get_text_config(), "use_cache", False):
        return {}
    name = next(field.name for field in dataclasses.fields(_output_type(model)) if field.name in CACHE_NAMES)
    again = {key: item.clone() if isinstance(item, Tensor) else item for key, item in given.items()}

    def fill() -> Any:
        ranks.meet(READING_A_CACHE)
        return engine.in_segments(again["input_ids"]).forward(**again, use_cache=True, return_dict=True)[name]

    return {name: DeferredCache(fill)}
