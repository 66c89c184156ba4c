"""What the server needs of an API's reply, and the reply of the two completion routes, whole or streamed."""

import json
import time
import uuid
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from mixpass.chat.choice import Choice, Delta
from mixpass.chat.outputs import choice_json, usage_json
from mixpass.serving.errors import ApiError
from mixpass.serving.protocol import ChatBody, CompletionBody

BATCH, PART_LENGTH = 32, 2**17  # tokens that are written as JSON at once; characters that are sent at once
DONE = "data: [DONE]\n\n"


class JsonText(str):
    """A value that is JSON already. Parsing it and writing it again could change a number's digits."""


def dumps(content: Any) -> str:
    """In ASCII, since some clients end an event's line at any Unicode line break."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def named_event(kind: str, **keys: Any) -> str:
    return f"event: {kind}\ndata: {dumps({'type': kind, **keys})}\n\n"


def json_pieces(content: Any) -> Iterator[str]:
    """As `dumps`, a little at a time, so that other threads run and a long reply is never whole in memory.

    An iterator is written as a list.
    """
    if isinstance(content, dict):
        for place, (key, value) in enumerate(content.items()):
            yield f"{',' if place else '{'}{dumps(key)}:"
            yield from json_pieces(value)
        yield "}" if content else "{}"
    elif isinstance(content, list) and not (content and type(content[0]) is int):
        for place, value in enumerate(content):
            yield "," if place else "["
            yield from json_pieces(value)
        yield "]" if content else "[]"
    elif isinstance(content, Iterator):
        yield "[" + dumps(list(islice(content, BATCH)))[1:-1]
        while batch := list(islice(content, BATCH)):
            yield "," + dumps(batch)[1:-1]
        yield "]"
    elif isinstance(content, JsonText):
        yield content.encode(errors="backslashreplace").decode()  # Half of a surrogate pair becomes its JSON escape.
    else:
        yield dumps(content)


class Reply(Protocol):
    """A whole reply is its `parts`. A stream is its `opening`, each delta's `events`, then `closing` or `failure`.

    `keep_alive` is what a stream sends when it has had nothing to say for a while.
    """

    is_large: bool  # It has numbers for each token, which may come to a hundred megabytes.

    def parts(self, deltas: list[Delta]) -> Iterator[str]: ...

    def opening(self) -> str: ...

    def events(self, delta: Delta) -> str: ...

    def keep_alive(self) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str: ...


class CompletionReply:
    """The reply of `/v1/completions` and `/v1/chat/completions`."""

    def __init__(self, model: str, choices: list[Choice], body: ChatBody | CompletionBody) -> None:
        prefix, kind = ("chatcmpl", "chat.completion") if isinstance(body, ChatBody) else ("cmpl", "text_completion")
        kind += ".chunk" if body.stream and isinstance(body, ChatBody) else ""
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model, "object": kind}
        self._choices, self._options, self._new_tokens = choices, body.stream_options, 0
        has_logprobs = choices[0].request.num_logprobs is not None
        self.is_large = has_logprobs or body.return_token_ids or body.return_routed_experts
        # vLLM has a chat's prompt beside the choices, or in a stream's first chunk.
        has_prompt = isinstance(body, ChatBody) and body.return_token_ids
        self._prompt = {"prompt_token_ids": choices[0].request.prompt} if has_prompt else {}

    def parts(self, deltas: list[Delta]) -> Iterator[str]:
        choices = [choice_json(delta) for delta in sorted(deltas, key=lambda delta: delta.choice.index)]
        usage, part = usage_json(self._choices, sum(len(delta.tokens) for delta in deltas)), ""
        for piece in json_pieces({**self._head, **self._prompt, "choices": choices, "usage": usage}):
            if len(part := part + piece) > PART_LENGTH:
                yield part
                part = ""
        yield part

    def opening(self) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        self._new_tokens += len(delta.tokens)
        chunk: dict[str, Any] = {**self._head, **self._prompt, "choices": [choice_json(delta, stream=True)]}
        self._prompt = {}
        if self._options.continuous_usage_stats:
            chunk["usage"] = usage_json(self._choices, self._new_tokens)
        elif self._options.include_usage:
            chunk["usage"] = None
        return f"data: {''.join(json_pieces(chunk)) if self.is_large else dumps(chunk)}\n\n"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        last = {**self._head, "choices": [], "usage": usage_json(self._choices, self._new_tokens)}
        return (f"data: {dumps(last)}\n\n" if self._options.include_usage else "") + DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {dumps(error.for_openai())}\n\n{DONE}"
