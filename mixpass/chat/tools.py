"""From a chat's tools and response format to the grammar that constrains its answer, and the format that parses it."""

from functools import partial
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from mixpass.chat.params import ChatParams, FieldError, Function, Params, Tool, blaming
from mixpass.chat.reader import ReplyFormat
from mixpass.errors import RequestError
from mixpass.hf.tool_formats import ToolFormat
from mixpass.runtime.grammar import NEWLINES, THINK, reasoning_after
from mixpass.runtime.lark import json_rule, text_rule

MOST_FORCED_CALLS = 32  # so that a weak model still ends
PREFIX_TOKENS = 256  # of the prompt's end, in which a checkpoint's response template looks for the answer's start


def offered_tools(params: ChatParams) -> list[Tool]:
    """The tools that the prompt lists."""
    allowed = params.tool_choice.allowed_tools
    return _named(params, [tool.function.name for tool in allowed.tools]) if allowed else params.tools


def _named(params: ChatParams, names: list[str]) -> list[Tool]:
    by_name = {tool.function.name: tool for tool in params.tools}
    if unknown := [name for name in names if name not in by_name]:
        raise FieldError(f"{unknown[0]!r} is not among the tools", "tool_choice")
    return [by_name[name] for name in dict.fromkeys(names)]


def format_grammar(params: Params) -> str | None:
    schema = params.response_format.definition
    with blaming("response_format"):
        return None if schema is None else f"start: {json_rule(schema)}"


class AnswerSpec:
    """One chat's `grammar`, if its answer is constrained, and the format in which that answer is parsed."""

    def __init__(self, params: ChatParams, tokenizer: Any, calling: ToolFormat) -> None:
        self._params, self._tokenizer, self._calling = params, tokenizer, calling
        choice = params.tool_choice
        mode = choice.allowed_tools.mode if choice.allowed_tools else choice.type
        tools = _named(params, [choice.function.name]) if choice.function else offered_tools(params)
        self._functions = [] if mode == "none" else [tool.function for tool in tools]
        self._required = mode not in ("none", "auto")
        self._single = mode == "function" or not params.parallel_tool_calls
        if self._required and not tools:
            raise FieldError("it needs tools", "tool_choice")
        self._earlier_calls = sum(len(message.tool_calls) for message in params.messages)
        self._schema = None if self._required else params.response_format.definition
        self._forces_calls = self._required or bool(self._functions and self._schema is not None)
        self.grammar = self._calls_grammar() if self._forces_calls else format_grammar(params)
        self.param = "tools" if self._schema is None else "response_format"  # what a grammar's error names

    def reply_format(self, prompt: list[int]) -> ReplyFormat:
        calling, most_calls = self._calling, 0 if not self._functions else 1 if self._single else None
        template = calling.forced_template if self._forces_calls else calling.response_template
        prefix = THINK if reasoning_after(self._tokenizer, prompt) == "begun" else ""
        if calling.own_template and not self.grammar:
            template, tail = calling.own_template, self._tokenizer.decode(prompt[-PREFIX_TOKENS:])
            answer = load_response_template(template).truncate_past_last_anchor(tail)
            prefix = prefix if answer == tail else answer
        typed = [] if self._forces_calls else list(map(_with_plain_types, self._functions))
        first = self._earlier_calls
        allowed = {function.name for function in self._functions}
        withheld = frozenset(tool.function.name for tool in self._params.tools) - allowed
        return ReplyFormat(
            template, prefix, lambda name, at: calling.id_of(name, first + at), most_calls, typed, withheld
        )

    def _calls_grammar(self) -> str:
        """Calls in the model's own markup, or else the answer that the response format describes."""
        calling, rules = self._calling, []
        text = partial(text_rule, tokenizer=self._tokenizer, added=self._tokenizer.added_tokens_decoder)
        options: dict[str, list[str]] = {"first": [], "later": []}
        for number, function in enumerate(self._functions):
            for place, (rule, lead) in enumerate((("first", calling.opening), ("later", calling.between))):
                # The lexer does not go back, so texts that begin alike must not be split.
                before, after = calling.around_arguments(function.name, self._earlier_calls + place)
                options[rule].append(f"{text(lead + before)} arguments{number} {text(after)}")
            with blaming("tools"):
                rules.append(f"arguments{number}: {json_rule(_arguments_schema(function), not function.strict)}")
        later = "" if self._single else f"later{{0,{MOST_FORCED_CALLS - 1}}}"
        calls = f"first {later} {text(calling.closing)}"
        if self._schema is not None:
            with blaming("response_format"):
                rules.append(f"answer: {json_rule(self._schema)}")
            calls = f"({calls} | answer)"  # A line break before them must not decide between the two.
        start = f"start: {NEWLINES} {calls}"
        return "\n".join([start, *(f"{rule}: {' | '.join(each)}" for rule, each in options.items()), *rules])


def _arguments_schema(function: Function) -> dict[str, Any]:
    if "object" not in str(function.parameters.get("type", "object")):
        raise RequestError(f"the parameters of {function.name} must describe an object")
    takes_none = function.parameters.keys() <= {"type", "title", "description", "properties", "required"}
    takes_none &= not (function.parameters.get("properties") or function.parameters.get("required"))
    return function.parameters | {"type": "object"} | ({"additionalProperties": False} if takes_none else {})


def _with_plain_types(function: Function) -> dict[str, Any]:
    """transformers' parser reads the types of arguments, but follows no `$ref`."""
    definitions = function.parameters.get("$defs")

    def resolved(schema: Any) -> Any:
        if isinstance(schema, dict) and isinstance(definitions, dict) and "$ref" in schema:
            target = definitions.get(str(schema["$ref"]).removeprefix("#/$defs/"))
            return {"type": target.get("type", ["object", "array"])} if isinstance(target, dict) else {}
        if isinstance(schema, dict) and isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
            return {"anyOf": list(map(resolved, options))}
        return schema

    listed = function.parameters.get("properties")
    properties = {key: resolved(each) for key, each in listed.items()} if isinstance(listed, dict) else {}
    return {"name": function.name, "parameters": {"properties": properties}}
