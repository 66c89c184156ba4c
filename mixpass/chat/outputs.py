"""Answers as JSON in OpenAI's shapes, for the server's replies and for the results of `mixpass generate`.

Log-probabilities are iterators, so that a writer need not hold all of them at once.
"""

import base64
import io
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.params import ChatParams

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def choice_json(delta: Delta, stream: bool = False) -> dict[str, Any]:
    choice, is_chat = delta.choice, isinstance(delta.choice.params, ChatParams)
    if is_chat:
        content: dict[str, Any] = {"delta" if stream else "message": _message(delta, stream)}
    else:
        content = {"text": choice.echo.text + delta.text if choice.echo and not delta.tokens.start else delta.text}
    wanted = choice.request.num_logprobs is not None
    logprobs = (_chat_logprobs if is_chat else _completion_logprobs)(delta) if wanted else None
    reason = "tool_calls" if delta.finish_reason == "stop" and choice.has_calls else delta.finish_reason
    return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": reason} | _rollout(delta)


def usage_json(choices: list[Choice], new_tokens: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = [choice.request for choice in choices[:: choices[0].params.n]]
    prompt = sum(request.prompt_length for request in firsts)
    counts = {"prompt_tokens": prompt, "completion_tokens": new_tokens, "total_tokens": prompt + new_tokens}
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens or 0 for each in firsts)}}


def _rollout(delta: Delta) -> dict[str, Any]:
    """The prompt's ids come with a choice's first delta, and the routed experts with its last."""
    params, request = delta.choice.params, delta.choice.request
    fields: dict[str, Any] = {}
    if params.return_token_ids:
        fields |= {} if delta.tokens.start else {"prompt_token_ids": request.prompt}
        fields["token_ids"] = [request.ids[request.prompt_length + at] for at in delta.tokens]
    if delta.finish_reason and (routed := request.routed_experts) is not None:
        # The engine may have run drafts past a stop string. An answer's last token is never run.
        experts = routed[: request.prompt_length + max(0, delta.tokens.stop - 1)].numpy()
        np.save(file := io.BytesIO(), experts.astype(np.int32))
        fields["routed_experts"] = base64.b64encode(file.getbuffer()).decode()  # vLLM's form
    return fields


def _message(delta: Delta, stream: bool) -> dict[str, Any]:
    message: dict[str, Any] = {} if delta.tokens.start else {"role": "assistant", "refusal": None}
    message["content"] = delta.text or (None if delta.calls and not stream else "")
    if delta.reasoning:  # DeepSeek's API has the first name, and vLLM's the second.
        message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
    if delta.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"index": call.place} if stream else {})
            for call in delta.calls
        ]
    return message


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: dict[int, float] | None  # likeliest first
    offset: int


def _scored(delta: Delta) -> Iterator[Scored]:
    request, echo = delta.choice.request, delta.choice.echo
    if echo and not delta.tokens.start:
        yield from map(Scored, request.ids, request.prompt_logprobs, request.top_prompt_logprobs, echo.offsets)
    for at in delta.tokens:
        offset = delta.choice.offsets[at] + (len(echo.text) if echo else 0)
        yield Scored(request.ids[request.prompt_length + at], request.logprobs[at], request.top_logprobs[at], offset)


def _completion_logprobs(delta: Delta) -> dict[str, Any]:
    name, entries = delta.choice.spellings.name, partial(_scored, delta)

    def named_top(entry: Scored) -> dict[str, float] | None:
        if entry.top is None or entry.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            # Of tokens that are spelled alike, the chosen one keeps the name, or else the likeliest.
            is_taken = name(token) in named or (token != entry.token and name(token) == name(entry.token))
            named[f"token_id:{token}" if is_taken else name(token)] = _finite(logprob)
        return named

    return {
        "tokens": (name(entry.token) for entry in entries()),
        "token_logprobs": (None if entry.logprob is None else _finite(entry.logprob) for entry in entries()),
        "top_logprobs": map(named_top, entries()),
        "text_offset": (entry.offset for entry in entries()),
    }


def _chat_logprobs(delta: Delta) -> dict[str, Any]:
    spellings = delta.choice.spellings

    def shown(token: int, logprob: Any) -> dict[str, Any]:
        return {"token": spellings.name(token), "logprob": _finite(logprob), "bytes": list(spellings[token])}

    return {
        "content": (
            shown(token, logprob) | {"top_logprobs": [shown(*each) for each in (top or {}).items()]}
            for token, logprob, top, _ in _scored(delta)
        ),
        "refusal": None,
    }
