"""Deltas of text in the shapes of OpenAI's responses."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from mixpass.serving.choice import Choice, Delta

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def dumps(content: Any) -> str:
    """In ASCII, since some clients end an event's line at any Unicode line break."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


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


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, choices: list[Choice]) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._body = choices[0].body
        self._prompt_tokens = sum(choice.request.prompt_length for choice in choices[:: self._body.n])
        self._new_tokens = 0

    def whole(self, deltas: list[Delta]) -> str:
        choices = [self._choice(delta) for delta in sorted(deltas, key=lambda delta: delta.choice.index)]
        return dumps({**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()})

    def chunk(self, delta: Delta) -> str:
        options = self._body.stream_options
        chunk: dict[str, Any] = {**self._head, "object": self.chunk_kind, "choices": [self._choice(delta)]}
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return dumps(chunk)

    def usage_chunk(self) -> str:
        return dumps({**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()})

    def _usage(self) -> dict[str, int]:
        prompt, new = self._prompt_tokens, self._new_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        self._new_tokens += len(delta.tokens)
        logprobs = None if delta.choice.request.num_logprobs is None else self._logprobs(delta)
        index, reason = delta.choice.index, delta.finish_reason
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
        name, entries = delta.choice.spellings.name, list(_scored(delta, with_prompt=not delta.tokens.start))

        def named_top(entry: Scored) -> dict[str, float] | None:
            if entry.top is None or entry.logprob is None:
                return None
            named: dict[str, float] = {}
            for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
                named.setdefault(name(token), _finite(logprob))  # of two tokens spelled alike, the likelier
            return named

        return {
            "tokens": [name(entry.token) for entry in entries],
            "token_logprobs": [None if entry.logprob is None else _finite(entry.logprob) for entry in entries],
            "top_logprobs": [named_top(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> dict[str, Any]:
        role = {} if delta.tokens.start else {"role": "assistant"}
        return {"delta" if self._body.stream else "message": {**role, "content": delta.text}}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        spellings = delta.choice.spellings

        def shown(token: int, logprob: Any) -> dict[str, Any]:
            return {"token": spellings.name(token), "logprob": _finite(logprob), "bytes": list(spellings[token])}

        return {
            "content": [
                shown(token, logprob) | {"top_logprobs": [shown(*each) for each in (top or {}).items()]}
                for token, logprob, top, _ in _scored(delta)
            ]
        }
