"""What the server needs of an API's reply, and the reply of the two completion routes, whole or streamed."""

import json
import time
import uuid
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.outputs import choice_json, usage_json
from mixpass.serving.protocol import ApiError, ChatBody, GenerationBody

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


class Reply(Protocol):
    """A whole reply is its `parts`. A stream is its `opening`, each delta's `events`, then `closing` or `failure`."""

    has_logprobs: bool

    def parts(self, deltas: list[Delta]) -> Iterator[str]: ...

    def opening(self) -> str: ...

    def events(self, delta: Delta) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str: ...


class CompletionReply:
    """The reply of `/v1/completions` and `/v1/chat/completions`."""

    def __init__(self, model: str, choices: list[Choice], body: GenerationBody) -> None:
        prefix, kind = ("chatcmpl", "chat.completion") if isinstance(body, ChatBody) else ("cmpl", "text_completion")
        kind += ".chunk" if body.stream and isinstance(body, ChatBody) else ""
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model, "object": kind}
        self._choices, self._options, self._new_tokens = choices, body.stream_options, 0
        self.has_logprobs = choices[0].request.num_logprobs is not None

    def parts(self, deltas: list[Delta]) -> Iterator[str]:
        choices = [choice_json(delta) for delta in sorted(deltas, key=lambda delta: delta.choice.index)]
        usage, part = usage_json(self._choices, sum(len(delta.tokens) for delta in deltas)), ""
        for piece in _pieces({**self._head, "choices": choices, "usage": usage}):
            if len(part := part + piece) > PART_LENGTH:
                yield part
                part = ""
        yield part

    def opening(self) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        self._new_tokens += len(delta.tokens)
        chunk: dict[str, Any] = {**self._head, "choices": [choice_json(delta, stream=True)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = usage_json(self._choices, self._new_tokens)
        elif self._options.include_usage:
            chunk["usage"] = None
        return f"data: {''.join(_pieces(chunk)) if self.has_logprobs else dumps(chunk)}\n\n"

    def closing(self) -> str:
        last = {**self._head, "choices": [], "usage": usage_json(self._choices, self._new_tokens)}
        return (f"data: {dumps(last)}\n\n" if self._options.include_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {dumps(error.body())}\n\n{DONE}"
