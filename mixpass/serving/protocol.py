"""What HTTP adds to the chat layer's parameters: a body's size, the model's name, streaming and error statuses."""

import json
from typing import Annotated, Any, Self

from mixpass.chat.params import (
    ChatParams,
    CompletionParams,
    FieldError,
    Fields,
    Message,
    Params,
    Text,
    check_size,
    items,
)

MOST_VALUES, MOST_STRINGS, MOST_CONTAINERS = 2**21, 2**19, 2**18  # in a body; docs/limits.md has their table
SLICE = 2**14  # bytes of a body that are counted at once, between which other threads run


class ApiError(FieldError):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _check_size(raw: bytes) -> None:
    """Parsed, a body of many small values takes 30 times its size, and no other thread runs meanwhile."""
    quotes = containers = commas = 0
    escape = b""
    for start in range(0, len(raw) if len(raw) > MOST_CONTAINERS else 0, SLICE):
        part = (escape + raw[start : start + SLICE]).replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        pieces = part.replace(b'\\"', b"").split(b'"')
        bare = b"".join(pieces[quotes % 2 :: 2])  # What is inside strings does not count.
        quotes += len(pieces) - 1
        containers += bare.count(b"[") + bare.count(b"{")
        commas += bare.count(b",")
        check_size(quotes // 2, MOST_STRINGS, "the number of strings in the body")
        check_size(containers, MOST_CONTAINERS, "the number of lists and objects in the body")
        check_size(commas, MOST_VALUES, "the number of values in the body")


class StreamOptions(Fields):
    labels = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Fields):
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _check_size(raw)
        try:
            # The hooks let other threads run during a long list of numbers.
            return cls.of(json.loads(raw, parse_int=lambda text: int(text), parse_float=lambda text: float(text)))
        except FieldError:
            raise
        except (ValueError, RecursionError) as error:
            raise FieldError(f"the body is not JSON: {error}") from None


class GenerationBody(Body, Params):
    labels = ("store", "verbosity", "service_tier", "prompt_cache_retention")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # These have no bearing on an answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None


class CompletionBody(GenerationBody, CompletionParams):
    pass


class ChatBody(GenerationBody, ChatParams):
    pass


class TokenizeBody(ChatBody):
    messages: Annotated[list[Message], items()] = []  # noqa: RUF012
    prompt: Text | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[list[int], items(MOST_VALUES)]
