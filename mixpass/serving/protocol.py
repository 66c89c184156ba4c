"""What HTTP adds to the chat layer's parameters: a body's size, the model's name, streaming and who is asking."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from mixpass.chat.choice import Choice
from mixpass.chat.inputs import InputProcessor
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
FORMAT = r"^response_format(\.json_schema)?"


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
    labels: ClassVar[tuple[str, ...]] = (
        "store",
        "verbosity",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None

    def identifiers(self) -> dict[str, Any]:
        """Two calls share a cached prefix only if all of these are equal."""
        return {"cache_salt": self.cache_salt, "user": self.user, "safety_identifier": self.safety_identifier}

    @model_validator(mode="after")
    def _salt_with_identifiers(self) -> Self:
        # JSON keeps the names and the boundaries, so no value of one identifier can pose as another's.
        if given := {name: value for name, value in self.identifiers().items() if value is not None}:
            self.cache_salt = hashlib.sha256(json.dumps(given).encode()).hexdigest()
        return self

    def choices(self, inputs: InputProcessor) -> list[Choice]:
        raise NotImplementedError


class CompletionBody(GenerationBody, CompletionParams):
    def choices(self, inputs: InputProcessor) -> list[Choice]:
        return inputs.completion(self)


class ChatBody(GenerationBody, ChatParams):
    def choices(self, inputs: InputProcessor) -> list[Choice]:
        return inputs.chat(self)


def thinking_hints(thinks: bool | None, effort: str | None) -> dict[str, Any]:
    """Templates name the switch in two ways. It comes first, since some take an effort only while they think."""
    hints = {"thinking": thinks, "enable_thinking": thinks, "reasoning_effort": effort}
    return {name: hint for name, hint in hints.items() if hint is not None}


class TranslatedBody(GenerationBody):
    """A chat in another API's shape. It has one answer, whose reasoning is always set apart."""

    # An error names a chat's field. These patterns rewrite that as the field which the client sent.
    origins: ClassVar[dict[str, str]] = {}
    least_tokens: ClassVar[int] = 1
    n: Literal[1] = 1
    chat_template_kwargs: dict[str, Any] = Field({})

    def chat_fields(self) -> dict[str, Any]:
        """The fields of the chat that this API spells in its own way."""
        raise NotImplementedError

    def template_hints(self) -> dict[str, Any]:
        """Settings for the chat template. Those that it does not take are left out."""
        raise NotImplementedError

    def choices(self, inputs: InputProcessor) -> list[Choice]:
        with self._naming_origins():
            return inputs.chat(self._as_chat(inputs), splits_reasoning=True, least_tokens=self.least_tokens)

    def prompt_ids(self, inputs: InputProcessor) -> list[int]:
        with self._naming_origins():
            return inputs.tokenize(self._as_chat(inputs))

    def _as_chat(self, inputs: InputProcessor) -> ChatParams:
        shared = self.model_dump(include={*Params.model_fields, "chat_template_kwargs"}, exclude_unset=True)
        chat = ChatParams.of(shared | self.chat_fields())
        chat.chat_template_kwargs = inputs.template_settings(chat, self.template_hints())
        return chat

    @contextmanager
    def _naming_origins(self) -> Iterator[None]:
        if self.response_format.type != "text":
            own = self.origins[FORMAT]
            raise FieldError(f"this route takes it as {own}", "response_format", code="unsupported_parameter")
        try:
            yield
        except FieldError as error:
            param = error.param
            for pattern, origin in self.origins.items():
                param = param and re.sub(pattern, origin, param)
            raise FieldError(error.cause, param, code=error.code) from error


class TokenizeBody(ChatBody):
    messages: Annotated[list[Message], items()] = []  # noqa: RUF012
    prompt: Text | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[list[int], items(MOST_VALUES)]
