"""From a chat's tools and response format to the grammar that constrains its answer, and the format that parses it."""

import re
from functools import partial
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from mixpass.chat.input_grammar import json_string_rule
from mixpass.chat.params import INPUT, ChatParams, FieldError, Function, Params, Tool, blaming
from mixpass.chat.reader import Layout, ReplyFormat
from mixpass.chat.strict import fits_schema
from mixpass.errors import RequestError
from mixpass.hf.tool_formats import REASONING_MARKS, ToolFormat, check_response_template
from mixpass.runtime.grammar import NEWLINES
from mixpass.runtime.lark import json_rule, text_rule

MOST_FORCED_CALLS = 32  # so that a weak model still ends
BEGUN_JSON = re.compile(r"\s*(\{|\[(?![A-Z]))")  # but not [THINK]
PREFIX_TOKENS = 256  # of the prompt's end, in which the answer's start is looked for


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
        last = params.messages[-1]
        self._prefill = last.content or "" if params.continue_final_message and last.role == "assistant" else ""
        if self.grammar and BEGUN_JSON.match(self._prefill):
            fault = "the answer is JSON from its first new token, so it cannot continue a message that has begun JSON"
            raise FieldError(fault, "continue_final_message")

    def reply_format(self, prompt: list[int]) -> ReplyFormat:
        calling, most_calls = self._calling, 0 if not self._functions else 1 if self._single else None
        schemas = {tool.function.name: tool.function.parameters for tool in self._params.tools}
        layout, prefix = Layout.of_syntax(calling.syntax, schemas), self._prefix(prompt)
        if (template := calling.own_template) and not self.grammar:
            try:
                check_response_template(template)
            except ValueError as error:
                advice = "Name the model's format by --tool-call-parser"
                raise FieldError(f"the tokenizer's response_template cannot be used: {error}. {advice}") from error
            layout, tail = Layout.of_template(template, schemas), self._tail(prompt)
            answer = load_response_template(template).truncate_past_last_anchor(tail)
            prefix = prefix if answer == tail else answer
        first, allowed, is_forced = (
            self._earlier_calls,
            {each.name: each for each in self._functions},
            bool(self.grammar),
        )

        def permits(name: str, arguments: str) -> bool:
            if name not in allowed:  # The client would run a tool that it has, and reports one that it lacks.
                return name not in schemas
            return is_forced or not allowed[name].strict or fits_schema(allowed[name], arguments)

        return ReplyFormat(
            layout, prefix, lambda name, at: calling.id_of(name, first + at), most_calls, permits, is_forced
        )

    def _prefix(self, prompt: list[int]) -> str:
        """The start of the answer that the prompt holds: a mark that opens the reasoning, and any prefill."""
        prefill = "" if self.grammar else self._prefill.lstrip()  # A grammar goes by the prompt's last mark alone.
        before = self._tail(prompt).rpartition(prefill.rstrip())[0] if prefill else self._tail(prompt)
        return next((mark for mark, _ in REASONING_MARKS if before.rstrip().endswith(mark)), "") + prefill

    def _tail(self, prompt: list[int]) -> str:
        return str(self._tokenizer.decode(prompt[-PREFIX_TOKENS - len(self._prefill.encode()) :]))

    def _calls_grammar(self) -> str:
        """Calls in the model's own markup, or else the answer that the response format describes."""
        calling, rules = self._calling, []
        text = partial(text_rule, tokenizer=self._tokenizer, added=self._tokenizer.added_tokens_decoder)
        options: dict[str, list[str]] = {"first": [], "later": []}
        for number, function in enumerate(self._functions):
            for place, (rule, lead) in enumerate((("first", calling.opening), ("later", calling.between))):
                # The lexer does not go back, so texts that begin alike must not be split.
                before, after = calling.around_arguments(function.name, self._earlier_calls + place)
                if function.input_grammar:
                    before, after = f'{before}{{"{INPUT}": "', '"}' + after
                options[rule].append(f"{text(lead + before)} arguments{number} {text(after)}")
            with blaming("tools"):
                rules.append(f"arguments{number}: {_arguments_rule(function)}")
        later = "" if self._single else f"later{{0,{MOST_FORCED_CALLS - 1}}}"
        calls = f"first {later} {text(calling.closing)}"
        if self._schema is not None:
            with blaming("response_format"):
                rules.append(f"answer: {json_rule(self._schema)}")
            calls = f"({calls} | answer)"  # A line break before them must not decide between the two.
        start = f"start: {NEWLINES} {calls}"
        return "\n".join([start, *(f"{rule}: {' | '.join(each)}" for rule, each in options.items()), *rules])


def _arguments_rule(function: Function) -> str:
    if function.input_grammar:
        return json_string_rule(function.input_grammar)
    if "object" not in str(function.parameters.get("type", "object")):
        raise RequestError(f"the parameters of {function.name} must describe an object")
    takes_none = function.parameters.keys() <= {"type", "title", "description", "properties", "required"}
    takes_none &= not (function.parameters.get("properties") or function.parameters.get("required"))
    closed = {"additionalProperties": False} if takes_none else {}
    return json_rule(function.parameters | {"type": "object"} | closed, lenient=not function.strict)
