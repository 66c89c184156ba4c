"""Splits an answer's text, as it comes, into reasoning, content and tool calls.

transformers' parser raises on a call that it cannot read, and that call's text is lost. So it is used twice: once
over the stream, only to find the regions, and once more on the text of each call.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

REASONING = ("thinking", "reasoning", "reasoning_content")
CALLS, END_OF_CALLS = "tool_calls", "end_of_calls"


class ToolCall(NamedTuple):
    place: int  # among the answer's calls
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ReplyFormat:
    """How to parse an answer. The choices of one chat share it."""

    template: dict[str, Any]
    prefix: str  # the part of the answer that the prompt holds, such as <think>
    name_call: Callable[[str, int], str]
    most_calls: int | None  # With 0, whatever looks like a call is content.
    tools: list[dict[str, Any]] = field(default_factory=list)  # They give types to arguments that are written bare.
    withheld: frozenset[str] = frozenset()  # Tools that the client has, and would run, but has not allowed.

    @cached_property
    def markup(self) -> str:
        """A text that holds every special token that the parser must see."""
        return json.dumps(self.template["fields"], ensure_ascii=False).replace("\\", "")

    @cached_property
    def regions(self) -> Any:
        """The template with every field as plain text, beside the text that opened it."""
        fields = {}
        for name, each in load_response_template(self.template).fields.items():
            fields[name] = {key: value for key, value in self.template["fields"][name].items() if "close" in key}
            fields[name] |= {"content_args": {"strip": False}, "transform": "{content}"}
            if each.open_re is not None:
                fields[name]["open_pattern"] = f"(?P<whole_opening>{each.open_re.pattern})"
                fields[name]["transform"] = ["{whole_opening}", "{content}"]
        return load_response_template(self.template | {"fields": fields})

    def calls_in(self, text: str) -> list[tuple[str, str]]:
        """The names and arguments of the calls in a text; none if any of them cannot be read, or is withheld."""
        template = self.template | {"defaults": {}, "fields": {CALLS: self.template["fields"][CALLS]}}
        try:
            found = parse_response(text, template, prefix="", tools=self.tools)[CALLS]
            while isinstance(found, list) and isinstance(found[0], list):
                (found,) = found
            functions = [each.get("function", each) for each in (found if isinstance(found, list) else [found])]
            calls = [_name_and_arguments(**each) for each in functions]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []
        return calls if self.withheld.isdisjoint(name for name, _ in calls) else []


def _name_and_arguments(name: Any, arguments: Any = None, **rest: Any) -> tuple[str, str]:
    arguments = {} if arguments is None and not rest else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("it is not a call")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)


class MessageReader:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self.calls: list[ToolCall] = []
        self.is_reasoning = False
        self._format, self._parser = reply_format, ResponseParser(reply_format.regions, prefix=reply_format.prefix)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._taken_calls = 0
        self._blank = ""  # Whitespace is held, since that around calls is not content.
        self._follows_reasoning = self._follows_call = False
        for event in self._parser.initial_events:
            self.is_reasoning = event["field"] in REASONING and event["type"] != "region_close"

    @property
    def has_all_calls(self) -> bool:
        return bool(self.calls) and len(self.calls) == self._format.most_calls

    def feed(self, text: str) -> None:
        for event in self._parser.feed(text) if text else ():
            self._handle(event, closed=True)

    def finish(self, cut_short: bool) -> None:
        """A model that stops by itself may leave out its last call's closing mark. A call that was cut is content."""
        for event in self._parser.finalize()[1]:
            self._handle(event, closed=False, cut_short=cut_short)
        if not self.calls:
            self._content.append(self._blank.lstrip("\n") if self._follows_reasoning else self._blank)

    def take(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """The content, the reasoning and the calls since the last time."""
        taken = "".join(self._content), "".join(self._reasoning), tuple(self.calls[self._taken_calls :])
        self._content, self._reasoning, self._taken_calls = [], [], len(self.calls)
        return taken

    def _handle(self, event: dict[str, Any], closed: bool, cut_short: bool = False) -> None:
        name, kind = event["field"], event["type"]
        if self.has_all_calls:
            return
        if name in REASONING:
            self.is_reasoning, self._follows_reasoning = kind != "region_close", True
            self._reasoning.append(event.get("text", ""))
        elif name not in (CALLS, END_OF_CALLS):
            self._say(event.get("text", ""))
        elif kind == "region_close":
            closing = self._format.template["fields"][name].get("close")
            text = "".join(event["value"]) + (closing if closed and isinstance(closing, str) else "")
            if (
                name == CALLS
                and self._format.most_calls != 0
                and not cut_short
                and (found := self._format.calls_in(text))
            ):
                self._add_calls(found)
            elif name == CALLS or not self._follows_call:
                self._say(text)

    def _add_calls(self, found: list[tuple[str, str]]) -> None:
        for place, (name, arguments) in enumerate(found[: self._format.most_calls], len(self.calls)):
            self.calls.append(ToolCall(place, self._format.name_call(name, place), name, arguments))
        self._blank, self._follows_call = "", True

    def _say(self, text: str) -> None:
        if not (said := text.rstrip()):
            self._blank += text
            return
        whole, self._blank = self._blank + said, text[len(said) :]
        self._content.append(whole.lstrip("\n") if self._follows_reasoning else whole)
        self._follows_reasoning = self._follows_call = False
