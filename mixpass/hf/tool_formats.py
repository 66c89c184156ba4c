"""How each family of models writes its reasoning and its tool calls."""

# ruff: noqa: RUF001

import json
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from mixpass.errors import ConfigError


class ReasoningMarks(NamedTuple):
    opening: str
    closing: str


THINK = ReasoningMarks("<think>", "</think>")
REASONING_MARKS = THINK, ReasoningMarks("[THINK]", "[/THINK]")


class CallSyntax(NamedTuple):
    """Patterns for reading a call. They allow for the slips that the released models are known to make."""

    head: str  # Without a match for its group `name`, the JSON that follows has the name.
    end: str = ""
    section: str = ""  # It may come before the first call.
    section_end: str = ""
    argument: str = ""  # It opens a bare argument, with the groups `key` and, if the model states it, `string`.
    argument_end: str = ""
    attempt: str = ""  # An argument starts like this, even one that is malformed.


@dataclass(frozen=True)
class ToolFormat:
    marks: tuple[str, ...]  # A chat template of this format holds all of these.
    syntax: CallSyntax
    call: str  # with its arguments in JSON, which is how a grammar forces them
    opening: str = ""
    between: str = ""
    closing: str = ""
    call_id: str = "call_{random}"
    id_pattern: str = "(?s).*"  # of the ids that the model may be shown
    own_template: dict[str, Any] | None = None  # the checkpoint's or the user's, which reads all but forced calls
    guessed: bool = False

    def id_of(self, name: str, index: int, random: str | None = None) -> str:
        """A call's id. `index` counts the calls of the whole conversation."""
        return self.call_id.format(name=name, index=index, random=random or uuid.uuid4().hex[:24])

    def around_arguments(self, name: str, index: int) -> tuple[str, str]:
        before, after = self.call.split("{arguments}")
        return before.replace("{name}", name).replace("{id}", self.id_of(name, index)), after

    def spell(self, calls: list[tuple[str, str]], first: int = 0) -> str:
        """The text in which the model writes these calls, each of which is a name and its arguments."""
        texts = [text.join(self.around_arguments(name, index)) for index, (name, text) in enumerate(calls, first)]
        return self.opening + self.between.join(texts) + self.closing


NAME = r'(?P<name>[^\s<>"\\{}]{1,128}?)'
DEEPSEEK = CallSyntax(
    head=rf"<｜tool▁call▁begin｜>\s*(?:function<｜tool▁sep｜>{NAME}|{NAME}\s*<｜tool▁sep｜>)",
    end="<｜tool▁call▁end｜>",
    section="<｜tool▁calls▁begin｜>",
    section_end="<｜tool▁calls▁end｜>",
)
DSML = CallSyntax(
    head=rf'<｜DSML｜ ?invoke\s+name="{NAME}"\s*(?:>|(?=/>))',
    end="</｜DSML｜ ?invoke>|/>",
    section=r"<｜DSML｜ ?\w{0,16}calls>",
    section_end=r"</｜DSML｜ ?\w{0,16}calls>",
    argument=r'<｜DSML｜ ?parameter\s+name="(?P<key>[^｜]{0,1024}?)"(?:\s+string="(?P<string>true|false)")?\s*>',
    argument_end="</｜DSML｜ ?parameter>",
    attempt=r"<｜DSML｜ ?parameter\s",
)
KIMI = CallSyntax(
    head=r'<\|tool_call_begin\|>\s*(?P<id>[^\s<>"]{1,160})\s*<\|tool_call_argument_begin\|>',
    end=r"<\|tool_call_end\|>",
    section=r"<\|tool_calls?_section_begin\|>",
    section_end=r"<\|tool_calls?_section_end\|>",
)
GLM = CallSyntax(
    head=rf"<tool_call>\s*{NAME}",
    end="</tool_call>",
    argument=r"<arg_key>\s*(?P<key>(?:(?!</?arg_).){0,1024}?)\s*</arg_key>\s*<arg_value>",
    argument_end="</arg_value>",
    attempt=r"<arg_key>[^<]{1,1024}(?:</arg_key>|<arg_value>)",
)
MISTRAL = CallSyntax(
    head=rf"\[TOOL_CALLS\]\s*(?:(?=\[\s*\{{)|{NAME}(?:\[CALL_ID\]\w*)?\s*(?:\[ARGS\]|(?=\{{))|(?=\{{))"
)


def _dsml(block: str, *marks: str) -> ToolFormat:
    call = '<｜DSML｜invoke name="{name}">\n{arguments}\n</｜DSML｜invoke>'
    return ToolFormat(("｜DSML｜", *marks), DSML, call, f"<｜DSML｜{block}>\n", "\n", f"\n</｜DSML｜{block}>")


FORMATS = {
    "deepseek_v3": ToolFormat(
        ("<｜tool▁sep｜>", "```json"),
        DEEPSEEK,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        between="\n",
        closing="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": ToolFormat(
        ("<｜tool▁sep｜>",),
        DEEPSEEK,
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": _dsml("function_calls", "function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "glm45": ToolFormat(
        ("<tool_call>", "<arg_key>"), GLM, "<tool_call>{name}\n{arguments}\n</tool_call>", between="\n"
    ),
    "hermes": ToolFormat(
        ("<tool_call>",),
        CallSyntax(head=r"<tool_call>(?=\s*[{\[`])", end="</tool_call>"),
        '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
        between="\n",
    ),
    "kimi_k2": ToolFormat(
        ("<|tool_call_argument_begin|>",),
        KIMI,
        "<|tool_call_begin|>{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
        id_pattern=r"functions\..+:\d+",  # The model imitates earlier ids, and names its tool nowhere else.
    ),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]",),
        MISTRAL,
        "[TOOL_CALLS]{name}[ARGS]{arguments}",
        call_id="{random:.9}",
        id_pattern="[a-zA-Z0-9]{9}",  # Some of its templates refuse any other.
    ),
}
Override = ToolFormat | dict[str, Any] | None  # a whole format, or a response template


def read_override(given: str) -> ToolFormat | dict[str, Any]:
    """The format of this name, or the response template in this file."""
    if given in FORMATS:
        return FORMATS[given]
    try:
        check_response_template(template := json.loads(Path(given).read_bytes()))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{given} is none of {', '.join(FORMATS)}, nor a response template: {error}") from error
    return dict(template)


def check_response_template(template: Any) -> None:
    """Raises ValueError if this release of transformers cannot follow the template."""
    ResponseParser(template, prefix="")
    if any("value_parser_by" in field.get("content_args", ()) for field in template["fields"].values()):
        # An older release overlooks this key, and would read every argument as a string.
        settings = {"tag_pattern": "(?P<key>a)(?P<value>1)"}
        by_key = {"value_parser_by": {"group": "key", "parsers": {"a": {"name": "int"}}}}
        trial = {"start_anchor": "^", "fields": {"call": {"content": "xml-inline", "content_args": settings | by_key}}}
        if parse_response("a1", trial, prefix="")["call"] != {"a": 1}:
            raise ValueError("its value_parser_by needs a newer release of transformers, such as 5.27")


def tool_format(tokenizer: Any, chat_template: str, override: Override = None) -> ToolFormat:
    if isinstance(override, ToolFormat):
        return override
    fitting = [each for each in FORMATS.values() if all(mark in chat_template for mark in each.marks)]
    best = max(fitting, key=lambda each: len(each.marks), default=replace(FORMATS["hermes"], guessed=True))
    return replace(best, own_template=override or getattr(tokenizer, "response_template", None))
