"""How each family of models writes its tool calls. The formats are data, in `response_templates/`."""

import functools
import json
import uuid
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from mixpass.errors import ConfigError

USUAL = "hermes"


@dataclass(frozen=True)
class ToolFormat:
    marks: list[str]  # A chat template of this format holds all of these.
    opening: str
    call: str  # with its arguments in JSON, which is how a grammar forces them
    between: str
    closing: str
    response_template: dict[str, Any]  # for transformers' parser
    call_id: str = "call_{random}"
    own_template: dict[str, Any] | None = None  # the checkpoint's or the user's, which reads all but forced calls
    guessed: bool = False

    def id_of(self, name: str, index: int) -> str:
        """A new call's id. `index` counts the calls of the whole conversation."""
        return self.call_id.format(name=name, index=index, random=uuid.uuid4().hex[:24])

    def around_arguments(self, name: str, index: int) -> tuple[str, str]:
        before, after = self.call.split("{arguments}")
        return before.replace("{name}", name).replace("{id}", self.id_of(name, index)), after

    def spell(self, calls: list[tuple[str, str]], first: int = 0) -> str:
        """The text in which the model writes these calls, each of which is a name and its arguments."""
        texts = [text.join(self.around_arguments(name, index)) for index, (name, text) in enumerate(calls, first)]
        return self.opening + self.between.join(texts) + self.closing

    @property
    def forced_template(self) -> dict[str, Any]:
        fields = self.response_template["fields"]
        calls = fields["tool_calls"] | {"content": "json", "content_args": {}}
        # A string in the JSON may spell the mark that closes a call, but never with the line break before it.
        if self.call.endswith(close := "\n" + calls["close"]):
            calls["close"] = close
        return self.response_template | {"fields": fields | {"tool_calls": calls}}


Override = ToolFormat | dict[str, Any] | None  # a whole format, or a response template


@functools.cache
def formats() -> dict[str, ToolFormat]:
    paths = sorted((files("mixpass.hf") / "response_templates").iterdir(), key=str)
    return {path.name.removesuffix(".json"): ToolFormat(**json.loads(path.read_bytes())) for path in paths}


def read_override(given: str) -> ToolFormat | dict[str, Any]:
    """The format of this name, or the response template in this file."""
    if given in formats():
        return formats()[given]
    try:
        ResponseParser(template := json.loads(Path(given).read_bytes()), prefix="")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{given} is none of {', '.join(formats())}, nor a response template: {error}") from error
    return dict(template)


def tool_format(tokenizer: Any, chat_template: str, override: Override = None) -> ToolFormat:
    if isinstance(override, ToolFormat):
        return override
    fitting = [each for each in formats().values() if all(mark in chat_template for mark in each.marks)]
    best = max(fitting, key=lambda each: len(each.marks), default=replace(formats()[USUAL], guessed=True))
    return replace(best, own_template=override or getattr(tokenizer, "response_template", None))
