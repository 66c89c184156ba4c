"""Parses one tool call, by the syntax of a known format or by a checkpoint's own response template.

A string argument may spell any mark of its format, so a call ends where it parses, not at the first closing mark.
"""

from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from json import JSONDecodeError
from typing import Any, NamedTuple, Protocol

import regex
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from mixpass.chat.arguments import DECODER, Schema, argument_names, argument_types, as_json, bare_value
from mixpass.hf.tool_formats import CallSyntax

CALLS = "tool_calls"  # the field of a response template
NEVER = "(?!)"
JSON_START = regex.compile(r"\s*(?:```(?:json)?\s*)?(?=[{\[])")
FENCE = regex.compile(r"\s*```")
Calls = list[tuple[str, str]]  # names, and arguments as JSON


class Mark(NamedTuple):
    pattern: Any
    may_grow: bool = False  # whether more text could change a match that reaches the end

    @classmethod
    def of(cls, pattern: str) -> "Mark":
        return cls(regex.compile(pattern or NEVER, regex.DOTALL))


class Ending(Enum):
    NOT_YET = auto()
    STOPPED = auto()  # by the model, which may leave out its last closing marks
    CUT = auto()


class Unfinished(Exception):
    """The text ends inside the call."""


class NoCall(Exception):
    """The text up to `end` looked like a call, and is none."""

    def __init__(self, end: int) -> None:
        self.end = end


class CallParser(Protocol):
    opening: Mark
    checkpoint: Mark  # A call may be whole by the end of this.
    section_end: Mark  # Right after a call, this is markup.

    def parse(self, text: str, start: int, ending: Ending) -> tuple[Calls, int]:
        """The calls that open at `start`, and where they end. `text` stops at a checkpoint, or at the answer's end."""


class SyntaxParser:
    def __init__(self, syntax: CallSyntax, tools: dict[str, Schema]) -> None:
        self._tools, self._has_end = tools, bool(syntax.end)
        _, end, section, section_end, argument, argument_end, attempt = (f"(?:{each or NEVER})" for each in syntax)
        head, body = rf"(?:{section}\s*)?{syntax.head}", rf"\s*(?:[{{\[]|```|{end}|{argument})"
        closing = f"(?:{argument_end}|{end}|{section_end})"
        self.opening, self.section_end = Mark.of(head + body), Mark.of(closing)
        # Only what follows a call of bare arguments shows that its closing marks were not part of a value.
        self.checkpoint = self.opening if syntax.argument else Mark.of(f"{head}{body}|{end}")
        self._head = Mark.of(rf"{head}(?={body}|\s*\Z)").pattern
        self._end = Mark.of(rf"\s*(?:{end}|(?={section_end}|{head}{body}))").pattern
        self._argument = Mark.of(rf"\s*{argument}").pattern
        value_end = rf"(?P<closes>{argument_end})(?P<fits>(?=\s*(?:{argument}|{attempt}|{end}|\Z)))?"
        self._in_value = Mark.of(rf"(?P<opens>{argument})|{value_end}|(?={attempt}|{head}{body})").pattern
        self._stutter = Mark.of(rf"\s*{end}\s*{section_end}(?:\s*{closing})*\s*").pattern

    def parse(self, text: str, start: int, ending: Ending) -> tuple[Calls, int]:
        if not (head := self._head.match(text, start)):
            raise NoCall(start + 1)
        at, name = head.end(), self._name(head)
        if opened := JSON_START.match(text, at):
            body, at = _json_at(text, opened.end())
            at = fence.end() if "`" in opened[0] and (fence := FENCE.match(text, at)) else at
        else:
            body, at = self._bare_arguments(text, at, name, ending)
        if closed := self._end.match(text, at):
            end = closed.end()
        elif opened and not self._has_end:
            end = at
        elif ending is Ending.STOPPED and not text[at:].strip() and (opened or body or name in self._tools):
            end = len(text)
        else:
            raise NoCall(at)
        try:
            return _calls_in(body if name is None else {"name": name, "arguments": body}), end
        except (ValueError, RecursionError):
            raise NoCall(end) from None

    def _name(self, head: Any) -> str | None:
        groups = head.groupdict()
        if (call_id := groups.get("id")) is None:
            name = groups.get("name")
            if name is None or name in self._tools or name[0].isalnum() or name[0] == "_":
                return name
            raise NoCall(head.end())  # prose, such as <tool_call>...</tool_call>
        # The id is functions.NAME:0, but a model that saw a client's version of one writes functions_NAME_0.
        name = regex.sub(r"^functions\.|:\d+$", "", call_id)
        if name in self._tools or name != call_id:
            return str(name)
        letters = _letters(call_id)
        fitting = [each for each in self._tools if regex.fullmatch(rf"(functions)?{_letters(each)}\d*", letters)]
        if not fitting:
            raise NoCall(head.end())
        return max(fitting, key=len)

    def _bare_arguments(self, text: str, at: int, name: str | None, ending: Ending) -> tuple[dict[str, Any], int]:
        arguments, parameters = {}, self._tools.get(name or "", {})
        while opened := self._argument.match(text, at):
            closed = self._value_end(text, opened.end(), ending)
            key, value, at = opened["key"], text[opened.end() : closed.start()], closed.end()
            if (is_string := opened.groupdict().get("string")) == "false":
                with suppress(ValueError, RecursionError):
                    arguments[key] = DECODER.decode(value)
                    continue
            arguments[key] = value if is_string == "true" else bare_value(value, argument_types(parameters, key, value))
        return arguments, at

    def _value_end(self, text: str, start: int, ending: Ending) -> Any:
        """Nothing is escaped in a bare value. It ends at the last closing mark before the next argument or call."""
        depth, first, last = 0, None, None
        for mark in self._in_value.finditer(text, start):
            if not mark["closes"]:
                if last:
                    return last
                depth += bool(mark["opens"])  # The value quotes an argument.
                continue
            if fits := mark["fits"] is not None:
                first = first or mark
            if depth:
                depth -= 1
            elif fits:
                last = mark
                if ending is not Ending.NOT_YET and self._stutter.fullmatch(text, mark.end()):
                    break  # V4 at times writes its closing marks twice.
        if ending is Ending.NOT_YET or not (found := last or (first if ending is Ending.STOPPED else None)):
            raise Unfinished
        return found


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, start)
    except JSONDecodeError as error:
        if error.pos == len(text) or error.msg.startswith("Unterminated string"):
            raise Unfinished from None
        raise NoCall(error.pos) from None
    except (ValueError, RecursionError):
        raise NoCall(start) from None


def _calls_in(found: Any) -> Calls:
    """Raises ValueError unless this is a call, or a list of them."""
    if isinstance(found, list) and found:
        return [call for each in found for call in _calls_in(each)]
    function = found.get("function", found) if isinstance(found, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
        raise ValueError("it names no tool")
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):  # JSON text, as in OpenAI's replies
        arguments = DECODER.decode(arguments or "{}")
    elif arguments is None and function.keys() <= {"name", "arguments", "id", "type"}:
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")
    name.encode()  # JSON can spell half of a surrogate pair.
    return [(name, as_json(arguments))]


def marks_of(field: Any) -> tuple[Mark | None, Mark | None]:
    """The marks that open and close a field of a loaded response template."""
    opening = field.open_re and Mark(field.open_re, not field.open_literals or field.open_literal_can_extend)
    return opening, field.close_re and Mark(field.close_re, not field.close_literals or field.close_literal_can_extend)


class TemplateParser:
    """Finds a call's extent, and leaves its inside to transformers."""

    def __init__(self, template: dict[str, Any], tools: dict[str, Schema], section_end: Mark | None) -> None:
        opening, closing = marks_of(load_response_template(template).fields[CALLS])
        self.opening, self.checkpoint = opening or Mark.of(r"\S"), closing or Mark.of(NEVER)
        self.section_end, self._tools = section_end or Mark.of(NEVER), tools
        field = {key: value for key, value in template["fields"][CALLS].items() if key != "close"}
        field["close_pattern"] = rf"(?:{self.checkpoint.pattern.pattern})\Z"
        self._template = load_response_template(template | {"defaults": {}, "fields": {CALLS: field}})

    def parse(self, text: str, start: int, ending: Ending) -> tuple[Calls, int]:
        if ending is not Ending.CUT:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                found = parse_response(text[start:], self._template, prefix="", tools=self._typed_tools)
                return _calls_in(found[CALLS]), len(text)
        if ending is Ending.NOT_YET or not (closed := self.checkpoint.pattern.search(text, start + 1)):
            raise Unfinished
        raise NoCall(closed.end())

    @cached_property
    def _typed_tools(self) -> list[Any]:
        """transformers reads only `type`. It tries them in order, so "integer" keeps a long number from a float."""

        def typed(schema: Schema) -> Schema:
            return {key: {"type": sorted(argument_types(schema, key) or ())} for key in argument_names(schema)}

        return [{"name": name, "parameters": {"properties": typed(schema)}} for name, schema in self._tools.items()]
