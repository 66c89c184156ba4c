"""`generate`. transformers prepares the config, inputs, processors and criteria; only its decoding loop is replaced."""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput, StoppingCriteriaList

from mixpass.errors import MixpassError, RequestError, warn_caller
from mixpass.generation.batch import generate_batch
from mixpass.generation.forward import CACHE_NAMES, DeferredCache, refuse_meta
from mixpass.generation.returned_cache import CacheFill, adds_nothing
from mixpass.generation.rows import GenerateCall, Rows
from mixpass.hf import transformers_private
from mixpass.hf.model import in_eval_mode
from mixpass.runtime.engine import Engine
from mixpass.runtime.grammar import CONSTRAINTS, default_end_token
from mixpass.runtime.settings import setting_sources, unserved_reason
from mixpass.runtime.sharded import agreed_criteria, common_random_numbers

# What the loop reads or has no need of. Any other model input sends the call to transformers' loop.
SERVED_INPUTS: tuple[str, ...] = (
    "attention_mask",
    "inputs_embeds",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    *CACHE_NAMES,
)
SERVED_INPUTS += ("output_router_logits",)  # transformers' loop computes them, and returns none.
LOOP_ARGUMENTS = ("streamer", "synced_gpus", "tokenizer", "assistant_model", "assistant_tokenizer", "inputs_tensor")
AGREED_SETTINGS = ("max_length", "eos_token_id", "stop_strings", "num_beams", "do_sample")  # they decide when it ends
REPLACED_FORWARD = "a forward that was replaced on the compiled model (replace it on the model itself)"

_announced: weakref.WeakKeyDictionary[Engine, set[str]] = weakref.WeakKeyDictionary()


@dataclass
class Session:
    """One call of `generate`."""

    engine: Engine
    given: dict[str, Any]  # the caller's keywords
    processor_arguments: dict[str, Any] = field(default_factory=dict)
    constraints: dict[str, Any] = field(default_factory=dict)  # taken out of `given`, as transformers lacks them
    resumed: DeferredCache | None = None  # taken out of `given`; it must end up holding this call's tokens
    replaced_forward: bool = False
    prepared: bool = False  # an error before this is a fault in the request

    def announce(self, reason: str) -> None:
        if self.constraints:
            raise RequestError(f"{min(self.constraints)} needs the engine, which cannot serve {reason}")
        self.prepared = True
        announced = _announced.setdefault(self.engine, set())
        if reason not in announced:
            announced.add(reason)
            warn_caller(f"mixpass cannot serve {reason}, so such calls run on transformers' own loop")

    def hand_over(self, fill: Callable[[], Any]) -> DeferredCache:
        """The cache to return. It is the caller's own if one was given, since transformers extends that in place."""
        if self.resumed is None:
            return DeferredCache(fill)
        self.resumed._fill = fill
        return self.resumed


def generate(engine: Engine, forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """`forward` is what a caller has put in place of the compiled model's own, if anything."""
    model = engine.model
    base: type = type(model)
    session = Session(engine, kwargs, replaced_forward=forward is not None)
    session.constraints = {name: given for name in CONSTRAINTS if (given := kwargs.pop(name, None)) is not None}
    sources = setting_sources(model, args[1] if args[1:] else kwargs.get("generation_config"), kwargs)
    kwargs |= default_end_token(session.constraints, kwargs.get("tokenizer"), *sources)
    input_ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    _check_inputs(input_ids, kwargs)
    for name in CACHE_NAMES:
        if adds_nothing(kwargs.get(name), model, input_ids, kwargs):
            session.resumed = kwargs.pop(name)
    if kwargs.get("custom_generate") is not None:
        session.announce("custom_generate")
    try:
        segmented = engine.in_segments(kwargs.get("inputs_embeds") if input_ids is None else input_ids)
        evaluating = in_eval_mode(segmented)  # Guidance and transformers' own loop call the modules.
        # A stand-in for this call: the model's own attributes, with the loops overridden.
        host = object.__new__(_host_class(base))
        vars(host).update(vars(evaluating), _session=session, **{"forward": forward} if forward else {})
        vars(host).pop("generate", None)
        return host.generate(*args, **kwargs)
    except (ValueError, TypeError) as error:
        if session.prepared or isinstance(error, MixpassError):
            raise
        raise RequestError(str(error)) from error


def _check_inputs(input_ids: Any, kwargs: dict[str, Any]) -> None:
    embeddings, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    if input_ids is not None:
        if not torch.is_tensor(input_ids) or input_ids.ndim != 2:
            raise RequestError("input_ids must be a tensor of shape [batch, length]")
        refuse_meta(input_ids)
        if embeddings is None and not input_ids.numel():
            raise RequestError("the prompt is empty")
        if input_ids.is_floating_point():
            raise RequestError(f"input_ids must hold whole numbers, not {input_ids.dtype}")
    if embeddings is not None and (embeddings.ndim != 3 or not embeddings.numel()):
        raise RequestError(f"inputs_embeds must have shape [batch, length, hidden], not {list(embeddings.shape)}")
    prompts = input_ids if embeddings is None else embeddings
    has_cache = any(kwargs.get(name) is not None for name in CACHE_NAMES)
    if mask is not None and prompts is not None and not has_cache and mask.shape != prompts.shape[:2]:
        raise RequestError(f"attention_mask has shape {list(mask.shape)}, the prompts {list(prompts.shape[:2])}")


@functools.cache
def _host_class(base: Any) -> Any:
    def loop(theirs: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(theirs)  # transformers reads the signature
        def run(host: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
            return _decode(host, theirs, input_ids, arguments)

        return run

    def remembering(theirs: Callable[..., Any]) -> Callable[..., Any]:
        def processors(host: Any, **arguments: Any) -> Any:
            host._session.processor_arguments = arguments
            return theirs(host, **arguments)

        return processors

    def batch(host: Any, inputs: Any, generation_config: Any = None, **settings: Any) -> Any:
        """`generate(cache_implementation="paged")` comes here, with its padded rows and all of its keywords."""
        settings.pop("input_ids", None)
        mask = settings.pop("attention_mask", None)
        prompts = inputs if mask is None else list(map(list, map(compress, inputs, mask.tolist())))
        outputs = generate_batch(
            host._session.engine, prompts, generation_config, **settings | host._session.constraints
        )
        for index, row in enumerate(inputs):
            outputs[f"req_{index}"].prompt_ids = row
        return outputs

    members = transformers_private.overrides(base, loop, remembering) | {"generate_batch": batch}
    return type(base.__name__, (base,), {**members, "__module__": base.__module__})


def _decode(host: Any, theirs: Callable[..., Any], input_ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
    session: Session = host._session
    ranks = session.engine.ranks
    if ranks:
        ranks.require_same("the arguments of generate", _terms(input_ids, arguments))
        arguments["stopping_criteria"] = StoppingCriteriaList(agreed_criteria(arguments["stopping_criteria"], ranks))
    inputs = dict(arguments)
    call = GenerateCall(
        engine=session.engine,
        input_ids=input_ids,
        config=inputs.pop("generation_config"),
        processors=inputs.pop("logits_processor"),
        criteria=inputs.pop("stopping_criteria"),
        processor_arguments=session.processor_arguments,
        options={name: inputs.pop(name, None) for name in LOOP_ARGUMENTS},
        constraints=session.constraints,
        mask=inputs.get("attention_mask"),
        embeddings=inputs.get("inputs_embeds"),
    )
    cache_name = next((name for name in CACHE_NAMES if inputs.get(name) is not None), None)
    reason = unserved_reason(call.config) or _unserved_input(call, inputs, session)
    if reason is None:
        session.engine.refresh()
        rows = Rows(call)
        if rows.servable:
            session.prepared = True
            sequences, scores, logits = rows.decode()
            cache = {}
            if cache_name and (call.config.return_dict_in_generate or session.resumed is not None):
                cache[cache_name] = session.hand_over(CacheFill.of(call, sequences, cache_name, inputs[cache_name]))
            if call.config.return_dict_in_generate:
                return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **cache)
            return sequences
        reason = "whole-batch logits processors on a batch beyond max_running_requests or max_cache_tokens"
    if session.given.get("custom_generate") is None:
        session.announce(reason)
    with common_random_numbers(ranks, input_ids.device, call.config.do_sample) if ranks else nullcontext():
        output = theirs(host, input_ids, **arguments)
    if cache_name:
        session.hand_over(lambda: inputs[cache_name])
    return output


def _terms(input_ids: torch.Tensor, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """What must be equal on every rank. Otherwise transformers' own loop would all-reduce different prompts."""
    mask, embeddings = arguments.get("attention_mask"), arguments.get("inputs_embeds")
    prompts = input_ids, mask, None if embeddings is None else embeddings.double().sum(-1)
    settings = {name: getattr(arguments["generation_config"], name) for name in AGREED_SETTINGS}
    return [None if each is None else each.tolist() for each in prompts], settings


def _has_gaps(mask: torch.Tensor) -> bool:
    runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    return bool(runs.max() > 1)


def _unserved_input(call: GenerateCall, inputs: dict[str, Any], session: Session) -> str | None:
    given, mask = session.given, call.prompt_mask
    if session.replaced_forward:
        return REPLACED_FORWARD
    if call.engine.in_callback:
        return "a call from one of its own callbacks"
    if given.get("custom_generate") is not None:
        return "custom_generate"
    if any(given.get(name) is not None for name in CACHE_NAMES):
        return "a caller's cache object"
    if call.options["synced_gpus"]:
        return "synced_gpus"
    # A window, a group of tokens and a recurrent state count a masked token's place, and the engine gives it none.
    if _has_gaps(mask) and call.engine.counts_places:
        return "an attention_mask with a gap between tokens, on a model with windows, groups or recurrent layers"
    if given.get("position_ids") is not None:
        positions = inputs["position_ids"].cpu()
        if positions.ndim != 2 or ((positions != mask.cumsum(1) - 1) & mask).any():
            return "position_ids that do not count each prompt's tokens from 0"
    for name, value in inputs.items():
        if name not in SERVED_INPUTS and value is not None and not (isinstance(value, dict) and not value):
            if name.endswith("token_type_ids") and not value.any():
                continue  # a processor's mark that every token is text
            return f"images or other inputs than text ({name})"
    return None
