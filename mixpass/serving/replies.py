"""Deltas of text in the shapes of OpenAI's responses."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from mixpass.serving.choice import Choice, Delta
from mixpass.serving.protocol import ApiError

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
BATCH, PART_LENGTH = 32, 2**17  # tokens that are written as JSON at once; characters that are sent at once
DONE = "data: [DONE]\n\n"


def dumps(content: Any) -> str:
    """In ASCII, since some clients end an event's line at any Unicode line break."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _pieces(content: Any) -> Iterator[str]:
    """As `dumps`, a little at a time, so that other threads run and a long reply is never whole in memory.

    An iterator is written as a list.
    """
    if isinstance(content, dict):
        for place, (key, value) in enumerate(content.items()):
            yield f"{',' if place else '{'}{dumps(key)}:"
            yield from _pieces(value)
        yield "}" if content else "{}"
    elif isinstance(content, list):
        for place, value in enumerate(content):
            yield "," if place else "["
            yield from _pieces(value)
        yield "]" if content else "[]"
    elif isinstance(content, Iterator):
        yield "[" + dumps(list(islice(content, BATCH)))[1:-1]
        while batch := list(islice(content, BATCH)):
            yield "," + dumps(batch)[1:-1]
        yield "]"
    else:
        yield dumps(content)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: dict[int, float] | None  # likeliest first
    offset: int


def _scored(delta: Delta, with_prompt: bool = False) -> Iterator[Scored]:
    request, echo = delta.choice.request, delta.choice.echo
    if with_prompt and echo:
        yield from map(Scored, request.ids, request.prompt_logprobs, request.top_prompt_logprobs, echo.offsets)
    for at in delta.tokens:
        offset = delta.choice.offsets[at] + (len(echo.text) if echo else 0)
        yield Scored(request.ids[request.prompt_length + at], request.logprobs[at], request.top_logprobs[at], offset)


class AnyReply(Protocol):
    """A stream is its `opening`, the `events` of each delta, and then its `closing` or its `failure`."""

    has_logprobs: bool

    def parts(self, deltas: list[Delta]) -> Iterator[str]: ...

    def opening(self) -> str: ...

    def events(self, delta: Delta) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str: ...


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, choices: list[Choice]) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._body, self.has_logprobs = choices[0].body, choices[0].request.num_logprobs is not None
        self._firsts = [choice.request for choice in choices[:: self._body.n]]
        self._prompt_tokens = sum(request.prompt_length for request in self._firsts)
        self._new_tokens = 0

    def whole(self, deltas: list[Delta]) -> str:
        return "".join(self.parts(deltas))

    def parts(self, deltas: list[Delta]) -> Iterator[str]:
        """Of the whole reply."""
        choices = [self._choice(delta) for delta in sorted(deltas, key=lambda delta: delta.choice.index)]
        part = ""
        for piece in _pieces({**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}):
            if len(part := part + piece) > PART_LENGTH:
                yield part
                part = ""
        yield part

    def opening(self) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        return f"data: {self.chunk(delta)}\n\n"

    def closing(self) -> str:
        return (f"data: {self.usage_chunk()}\n\n" if self._body.stream_options.include_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {dumps(error.body())}\n\n{DONE}"

    def chunk(self, delta: Delta) -> str:
        options = self._body.stream_options
        chunk: dict[str, Any] = {**self._head, "object": self.chunk_kind, "choices": [self._choice(delta)]}
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return "".join(_pieces(chunk)) if self.has_logprobs else dumps(chunk)

    def usage_chunk(self) -> str:
        return dumps({**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()})

    def _usage(self) -> dict[str, Any]:
        prompt, new = self._prompt_tokens, self._new_tokens
        details = {"cached_tokens": sum(request.cached_tokens or 0 for request in self._firsts)}
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": details}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        self._new_tokens += len(delta.tokens)
        logprobs = self._logprobs(delta) if self.has_logprobs else None
        index, reason = delta.choice.index, delta.finish_reason
        reason = "tool_calls" if reason == "stop" and delta.choice.has_calls else reason
        return {"index": index, **self._content(delta), "logprobs": logprobs, "finish_reason": reason}

    @abstractmethod
    def _content(self, delta: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, Any]: ...


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta) -> dict[str, Any]:
        echo = delta.choice.echo
        return {"text": echo.text + delta.text if echo and not delta.tokens.start else delta.text}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        name, entries = delta.choice.spellings.name, partial(_scored, delta, with_prompt=not delta.tokens.start)

        def named_top(entry: Scored) -> dict[str, float] | None:
            if entry.top is None or entry.logprob is None:
                return None
            named: dict[str, float] = {}
            for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
                named.setdefault(name(token), _finite(logprob))  # of two tokens spelled alike, the likelier
            return named

        return {
            "tokens": (name(entry.token) for entry in entries()),
            "token_logprobs": (None if entry.logprob is None else _finite(entry.logprob) for entry in entries()),
            "top_logprobs": map(named_top, entries()),
            "text_offset": (entry.offset for entry in entries()),
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> dict[str, Any]:
        stream = self._body.stream
        message: dict[str, Any] = {} if delta.tokens.start else {"role": "assistant"}
        message["content"] = delta.text or (None if delta.calls and not stream else "")
        if delta.reasoning:  # DeepSeek's API has the first name, and vLLM's the second.
            message |= {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning}
        if delta.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.place} if stream else {})
                for call in delta.calls
            ]
        return {"delta" if stream else "message": message}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        spellings = delta.choice.spellings

        def shown(token: int, logprob: Any) -> dict[str, Any]:
            return {"token": spellings.name(token), "logprob": _finite(logprob), "bytes": list(spellings[token])}

        return {
            "content": (
                shown(token, logprob) | {"top_logprobs": [shown(*each) for each in (top or {}).items()]}
                for token, logprob, top, _ in _scored(delta)
            )
        }
