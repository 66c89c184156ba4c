"""From the arguments of `Engine.submit` to a checked request."""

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
    invalid_settings_refused,
    prepare_config,
    setting_sources,
)


def make_request(
    engine: RequestOwner,
    token_ids: Any = None,
    generation_config: Any = None,
    *,
    inputs_embeds: torch.Tensor | None = None,
    seed: int | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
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
    model, vocab_size = engine.model, engine.vocab_size
    if (token_ids is None) == (inputs_embeds is None):
        raise RequestError("give either token ids or inputs_embeds")
    kinds = {"inputs_embeds": (inputs_embeds, torch.Tensor), "assistant_model": (assistant_model, torch.nn.Module)}
    for name, (given, kind) in (kinds | {"generation_config": (generation_config, hf.GenerationConfig)}).items():
        if given is not None and not isinstance(given, kind):
            raise RequestError(f"{name} must be a {kind.__name__}, not {type(given).__name__}")
    shown = as_ids(token_ids) if inputs_embeds is None else []
    prompt = shown if inputs_embeds is None else [0] * len(torch.atleast_1d(inputs_embeds))
    check_prompt(engine, prompt, inputs_embeds)
    if seed is not None and not isinstance(seed, Integral):
        raise RequestError(f"seed must be a whole number, not {seed!r}")
    check_limit(int(seed or 0).bit_length(), SEED_BITS, "the number of bits in seed")
    if prompt_logprobs is not None and inputs_embeds is not None:
        raise RequestError("prompt_logprobs needs token ids, not inputs_embeds")

    with invalid_settings_refused():
        if fields.get("output_scores") or fields.get("output_logits"):
            fields["return_dict_in_generate"] = True  # or transformers warns that they are ignored
        constraints = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        fields |= default_end_token(constraints, tokenizer, *setting_sources(model, generation_config, fields))
        config, default_lengths = prepare_config(model, generation_config, fields)
        if config.num_return_sequences != 1:
            raise RequestError("a request is one sequence: submit the prompt once for each of num_return_sequences")
        check_config(config, vocab_size)
        transformers_private.prepare_special_tokens(model, config, True, device=model_device(model))
        if negative_prompt_ids is not None and config.guidance_scale in (None, 1):
            raise RequestError("negative_prompt_ids needs a guidance_scale other than 1")
        inputs = torch.tensor([prompt], device=model_device(model)) if inputs_embeds is None else inputs_embeds[None]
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
        max_length = len(prompt) + int(config.max_length) - len(shown)
        processors = transformers_private.get_logits_processor(
            model,
            generation_config=config,
            input_ids_seq_length=len(shown),
            encoder_input_ids=inputs,
            prefix_allowed_tokens_fn=prefix_allowed_tokens_fn,
            logits_processor=logits_processor,
            device=model_device(model),
            negative_prompt_ids=negative_prompt_ids,
        )
        drafter = engine.drafter(
            config,
            prompt,
            max_length,
            assistant_model=assistant_model,
            target_tokenizer=tokenizer,
            assistant_tokenizer=assistant_tokenizer,
        )
        config.max_length = None  # the request counts its own length
        criteria = transformers_private.get_stopping_criteria(
            model, config, stopping_criteria or hf.StoppingCriteriaList(), tokenizer
        )
        settings = SamplingSettings.of(config, processors, criteria)
        matcher = make_matcher(constraints, tokenizer, vocab_size, config, shown)
        num_logprobs = _count("logprobs", logprobs, vocab_size)
        num_prompt_logprobs = _count("prompt_logprobs", prompt_logprobs, vocab_size)
    entries = (num_logprobs or 0) * (max_length - len(prompt)) + (num_prompt_logprobs or 0) * len(prompt)
    check_limit(entries, MOST_LOGPROB_ENTRIES, "logprobs and prompt_logprobs, times the tokens that they cover,")
    if drafter and (inputs_embeds is not None or config.guidance_scale not in (None, 1) or config.watermarking_config):
        raise RequestError("a speculating request cannot have inputs_embeds, guidance_scale or a watermark")

    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context is not None and max_length > context:
        warnings.warn(f"a request may run past the model's maximum length of {context} tokens", stacklevel=4)
    return Request(
        engine=engine,
        ids=list(prompt),
        prompt_length=len(prompt),
        max_length=max_length,
        settings=settings,
        shown_prompt=shown,
        embeddings=inputs_embeds,
        seed=None if seed is None else int(seed),
        num_logprobs=num_logprobs,
        num_prompt_logprobs=num_prompt_logprobs,
        prompt_logprobs=[] if num_prompt_logprobs is None else [None],
        top_prompt_logprobs=[] if num_prompt_logprobs is None else [None],
        drafter=drafter,
        matcher=matcher,
        streamer=streamer,
    )


def check_prompt(engine: RequestOwner, prompt: list[int], embeddings: torch.Tensor | None) -> None:
    if not prompt:
        raise RequestError("the prompt is empty")
    check_ids(prompt, engine.vocab_size, "the prompt")
    if embeddings is not None:
        if not engine.takes_embeddings():
            raise RequestError(
                "this model does more with its token ids than look them up, so the engine cannot take inputs_embeds: "
                "pass ids, or use the uncompiled model"
            )
        width = embedding_shape(engine.model)[1]
        if embeddings.shape[1:] != (width,) or not embeddings.is_floating_point():
            raise RequestError(
                f"inputs_embeds needs {width} floats for each token, not {embeddings.dtype} {list(embeddings.shape)}"
            )


def _count(name: str, value: int | None, vocab_size: int) -> int | None:
    """How many of the likeliest tokens to report beside the chosen one. True means none of them."""
    if isinstance(value, bool):
        return 0 if value else None
    if value is not None and not (isinstance(value, Integral) and 0 <= value <= vocab_size):
        raise RequestError(f"{name} must be a whole number from 0 to {vocab_size}, not {value!r}")
    return None if value is None else int(value)
