"""OpenAI's sampling fields as the engine's settings."""

from typing import Any

import torch
import transformers as hf

from mixpass.chat.params import Params

COLDEST = 1e-5  # a lower temperature is greedy: dividing by it could overflow
# For what neither the call nor the model's generation config sets. transformers' own top_k would be 50.
DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}


class Penalties(hf.LogitsProcessor):
    """OpenAI's two. Unlike transformers' `repetition_penalty`, they subtract, and they overlook the prompt."""

    def __init__(self, presence: float, frequency: float, prompt_length: int) -> None:
        self.presence, self.frequency, self.prompt_length = presence, frequency, prompt_length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        new = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
        return scores - self.frequency * counts - self.presence * counts.sign()


def end_tokens(config: Any, tokenizer: Any) -> list[int]:
    """Some chat models name the end of a turn in the tokenizer alone."""
    named = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return sorted({*named, tokenizer.eos_token_id} - {None})


def settings(params: Params, config: Any, tokenizer: Any, prompt_length: int) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for name, default in DEFAULTS.items():
        given = (getattr(params, name), getattr(config, name))
        chosen[name] = next((value for value in given if value is not None), default)
    chosen["top_k"] = max(0, chosen["top_k"])
    if chosen["temperature"] < COLDEST:
        chosen = {"do_sample": False, "repetition_penalty": chosen["repetition_penalty"]}
    if params.presence_penalty or params.frequency_penalty:
        penalties = Penalties(params.presence_penalty, params.frequency_penalty, prompt_length)
        chosen["logits_processor"] = hf.LogitsProcessorList([penalties])
    if params.logit_bias:
        chosen["sequence_bias"] = {(token,): bias for token, bias in params.logit_bias.items()}
    ends = params.stop_token_ids + ([] if params.ignore_eos else end_tokens(config, tokenizer))
    if ends and params.min_tokens:
        chosen["min_new_tokens"] = params.min_tokens
    return {"do_sample": True, "eos_token_id": ends or None} | chosen
