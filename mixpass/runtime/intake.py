"""Builds every request. `make_request` first prepares `submit`'s arguments, as transformers does `generate`'s."""

import warnings
from numbers import Integral
from typing import Any

import torch
import transformers as hf

from mixpass.errors import RequestError
from mixpass.hf import transformers_private
from mixpass.hf.model import embedding_shape, model_device
from mixpass.runtime.grammar import default_end_token, make_matcher
from mixpass.runtime.request import Request, RequestOwner, as_ids
from mixpass.runtime.settings import (
    MOST_LOGPROB_ENTRIES,
    SEED_BITS,
    SamplingSettings,
    check_config,
    check_ids,
    check_limit,
    has_stateful_processor,
    invalid_settings_refused,
    prepare_config,
    setting_sources,
)

Prompt = list[int] | torch.Tensor  # token ids, or their embeddings [length, hidden]


def make_request(
    engine: RequestOwner,
    token_ids: Any = None,
    generation_config: Any = None,
    *,
    inputs_embeds: torch.Tensor | None = None,
    seed: int | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    logprobs_mode: str = "raw",
    return_routed_experts: bool = False,
    cache_salt: str | None = None,
    streamer: Any = None,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    prefix_allowed_tokens_fn: Any = None,
    negative_prompt_ids: torch.Tensor | None = None,
    tokenizer: Any = None,
    assistant_model: Any = None,
    assistant_tokenizer: Any = None,
    json_schema: Any = None,
    regex: Any = None,
    grammar: str | None = None,
    **fields: Any,
) -> Request:
    model, vocab_size, device = engine.model, engine.vocab_size, model_device(engine.model)
    if (token_ids is None) == (inputs_embeds is None):
        raise RequestError("give either token ids or inputs_embeds")
    for name, given, kind in (
        ("inputs_embeds", inputs_embeds, torch.Tensor),
        ("assistant_model", assistant_model, torch.nn.Module),
        ("generation_config", generation_config, hf.GenerationConfig),
        ("return_routed_experts", return_routed_experts, bool),
        ("cache_salt", cache_salt, str),
    ):
        if given is not None and not isinstance(given, kind):
            raise RequestError(f"{name} must be a {kind.__name__}, not {type(given).__name__}")
    shown = as_ids(token_ids) if inputs_embeds is None else []
    prompt = checked_prompt(engine, shown if inputs_embeds is None else inputs_embeds)
    if prompt_logprobs is not None and inputs_embeds is not None:
        raise RequestError("prompt_logprobs needs token ids, not inputs_embeds")

    with invalid_settings_refused():
        if seed is not None and not isinstance(seed, Integral):
            raise RequestError(f"seed must be a whole number, not {seed!r}")
        check_limit(int(seed or 0).bit_length(), SEED_BITS, "the number of bits in seed")
        if logprobs_mode not in ("raw", "processed"):
            raise RequestError(f'logprobs_mode must be "raw" or "processed", not {logprobs_mode!r}')
        logprobs = _count("logprobs", logprobs, vocab_size)
        prompt_logprobs = _count("prompt_logprobs", prompt_logprobs, vocab_size)
        if fields.get("output_scores") or fields.get("output_logits"):
            fields["return_dict_in_generate"] = True  # or transformers warns that they are ignored
        constraints = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        fields |= default_end_token(constraints, tokenizer, *setting_sources(model, generation_config, fields))
        config, default_lengths = prepare_config(model, generation_config, fields)
        if config.num_return_sequences != 1:
            raise RequestError("a request is one sequence: submit the prompt once for each of num_return_sequences")
        check_config(config, vocab_size, negative_prompt_ids)
        transformers_private.prepare_special_tokens(model, config, True, device=device)
        if negative_prompt_ids is not None and config.guidance_scale in (None, 1):
            raise RequestError("negative_prompt_ids needs a guidance_scale other than 1")
        if negative_prompt_ids is not None and len(negative_prompt_ids) > 1:
            raise RequestError("a request is one sequence, so negative_prompt_ids must have one row")
        inputs = torch.tensor([shown], device=device) if inputs_embeds is None else inputs_embeds[None]
        config = transformers_private.prepare_generated_length(
            model,
            config,
            **default_lengths,
            model_input_name="input_ids" if inputs_embeds is None else "inputs_embeds",
            input_ids_length=len(shown),
            inputs_tensor=inputs,
        )
        transformers_private.validate_generated_length(
            model, config, len(shown), default_lengths["has_default_max_length"]
        )
        new_tokens = int(config.max_length) - len(shown)
        processors = transformers_private.get_logits_processor(
            model,
            generation_config=config,
            input_ids_seq_length=len(shown),
            encoder_input_ids=inputs,
            prefix_allowed_tokens_fn=prefix_allowed_tokens_fn,
            logits_processor=logits_processor,
            device=device,
            negative_prompt_ids=negative_prompt_ids,
        )
        config.max_length = None  # the request counts its own length
        criteria = transformers_private.get_stopping_criteria(
            model, config, stopping_criteria or hf.StoppingCriteriaList(), tokenizer
        )
        settings = SamplingSettings.of(config, processors, criteria)
        assistant = {"assistant_model": assistant_model, "assistant_tokenizer": assistant_tokenizer}
        request = build_request(engine, prompt, shown, new_tokens, config, settings, constraints, tokenizer, assistant)
    if request.drafter and (inputs_embeds is not None or has_stateful_processor(config)):
        raise RequestError("a speculating request cannot have inputs_embeds, guidance_scale or a watermark")
    request.seed, request.streamer = None if seed is None else int(seed), streamer
    request.cache_salt, request.processed_logprobs = cache_salt, logprobs_mode == "processed"
    request.routing = engine.new_routing() if return_routed_experts else None
    request.num_logprobs, request.num_prompt_logprobs = logprobs, prompt_logprobs
    if request.num_prompt_logprobs is not None:
        request.prompt_logprobs, request.top_prompt_logprobs = [None], [None]
    entries = (request.num_logprobs or 0) * new_tokens + (request.num_prompt_logprobs or 0) * len(prompt)
    check_limit(entries, MOST_LOGPROB_ENTRIES, "logprobs and prompt_logprobs, times the tokens that they cover,")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context is not None and request.max_length > context:
        warnings.warn(f"a request may run past the model's maximum length of {context} tokens", stacklevel=4)
    return request


def build_request(
    engine: RequestOwner,
    prompt: Prompt,
    shown: list[int],
    new_tokens: int,
    config: Any,
    settings: SamplingSettings,
    constraints: dict[str, Any],
    tokenizer: Any,
    assistant: dict[str, Any],
) -> Request:
    """`prompt` is from `checked_prompt`, and `shown` is what callbacks see of it. `config` is prepared already."""
    embeddings, text = (None, prompt) if isinstance(prompt, list) else (prompt.detach().clone(), [])
    ids, max_length = list(text) or [0] * len(prompt), len(prompt) + new_tokens
    return Request(
        engine=engine,
        ids=ids,
        prompt_length=len(ids),
        max_length=max_length,
        settings=settings,
        shown_prompt=shown,
        embeddings=embeddings,
        drafter=engine.drafter(config, ids, max_length, target_tokenizer=tokenizer, **assistant),
        matcher=make_matcher(constraints, tokenizer, engine.vocab_size, config, text),
    )


def checked_prompt(engine: RequestOwner, prompt: Prompt) -> Prompt:
    if isinstance(prompt, list):
        check_ids(prompt, engine.vocab_size, "the prompt")
    elif not engine.takes_embeddings():
        raise RequestError(
            "this model does more with its token ids than look them up, so the engine cannot take inputs_embeds: "
            "pass ids, or use the uncompiled model"
        )
    elif prompt.shape[1:] != ((width := embedding_shape(engine.model)[1]),) or not prompt.is_floating_point():
        raise RequestError(f"inputs_embeds needs {width} floats a token, not {prompt.dtype} {list(prompt.shape)}")
    elif prompt.is_meta or prompt.layout is not torch.strided:
        raise RequestError(f"inputs_embeds must be a dense tensor with data, not {prompt.layout} on {prompt.device}")
    if not len(prompt):
        raise RequestError("the prompt is empty")
    return prompt


def _count(name: str, value: int | None, vocab_size: int) -> int | None:
    """How many of the likeliest tokens to report beside the chosen one. True means none of them."""
    if isinstance(value, bool):
        return 0 if value else None
    if value is not None and not (isinstance(value, Integral) and 0 <= value <= vocab_size):
        raise RequestError(f"{name} must be a whole number from 0 to {vocab_size}, not {value!r}")
    return None if value is None else int(value)
