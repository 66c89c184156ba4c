"""A call of Anthropic's `/v1/messages` as a chat."""

import base64
import re
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mixpass.chat.params import MOST_STOPS, MOST_TOOLS, Content, Count, FieldError, Fields, Stop, Text, ToolName, items
from mixpass.chat.unsupported import log_no_effect
from mixpass.serving.protocol import FORMAT, TranslatedBody, thinking_hints

# By a block's type: the roles that may send it, and the keys that it needs.
BLOCKS = {
    "text": (("user", "assistant", "system"), ("text",)),
    "thinking": (("assistant",), ("thinking",)),
    "redacted_thinking": (("assistant",), ()),
    "tool_use": (("assistant",), ("id", "name", "input")),
    "tool_result": (("user",), ("tool_use_id",)),
}
# Claude Code opens its system prompt with this line. It changes with each call, so no prefix would ever be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")
SIGNATURE = "mixpass:"


def signature(omitted: str = "") -> str:
    """Nothing is stored, so thinking that a client asked not to see comes back to the model in its signature."""
    return SIGNATURE + base64.b64encode(omitted.encode()).decode()


class Block(Fields):
    labels = ("cache_control", "citations", "caller", "data", "parsed_output")
    type: str
    text: Text | None = None
    thinking: Text | None = None
    signature: str = ""
    id: Text | None = None
    name: Text | None = None
    input: dict[str, Any] | None = None
    tool_use_id: Text | None = None
    content: Content = None
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @model_validator(mode="wrap")
    @classmethod
    def _is_served_and_whole(cls, given: Any, validate: Any) -> Any:
        if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind not in BLOCKS:
            raise ValueError(
                f"a block of type {kind[:80]!a} is not supported: only text, thinking and tools are served"
            )
        block = validate(given)
        if missing := [key for key in BLOCKS[block.type][1] if getattr(block, key) is None]:
            raise ValueError(f"a {block.type} block needs the key {missing[0]}")
        return block

    def reasoning(self) -> str:
        if not self.thinking and self.signature.startswith(SIGNATURE):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(SIGNATURE)).decode()
        return self.thinking or ""

    def result(self) -> dict[str, Any]:
        """No chat template has a place for a failure but the text."""
        mark = "Error: " if self.is_error or self.status == "failed" else ""
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": mark + (self.content or "")}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        items(),
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ]

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        for block in self.content:
            if self.role not in BLOCKS[block.type][0]:
                raise ValueError(f"a message of the role {self.role} cannot hold a {block.type} block")
        return self


class MessagesTool(Fields):
    labels = (
        "cache_control",
        "eager_input_streaming",
        "defer_loading",
    )  # Every tool is shown, and its calls come whole.
    type: Text = "custom"
    name: ToolName | None = None
    description: Text | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type != "custom":  # Anthropic runs it, or has trained its own models on its schema.
            log_no_effect("hosted tool", self.type)
        elif self.name is None or self.input_schema is None:
            raise ValueError("a tool needs the keys name and input_schema")
        return self

    def as_function(self) -> dict[str, Any]:
        keys = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": {key: value for key, value in keys.items() if value is not None}}


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Text | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Any:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Text | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Text | None = None
    format: OutputFormat | None = None


class CountBody(TranslatedBody):
    """The body of `/v1/messages/count_tokens`."""

    labels = ("cache_control", "service_tier", "speed", "inference_geo")
    origins: ClassVar[dict[str, str]] = {
        r"^messages.*": "messages",
        FORMAT: "output_config.format",
        r"\.function\b": "",
    }
    least_tokens: ClassVar[int] = 0  # It warms the prefix cache.
    messages: Annotated[list[Turn], items(least=1)]
    system: Content = None
    stop_sequences: Annotated[list[Stop], items(MOST_STOPS)] = Field([])
    tools: Annotated[list[MessagesTool], items(MOST_TOOLS)] = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`

    @field_validator("metadata")
    @classmethod
    def _has_a_plain_user(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(metadata.get("user_id"), str | None):
            raise ValueError("its user_id must be a string")
        return metadata

    def identifiers(self) -> dict[str, Any]:
        return super().identifiers() | {"metadata.user_id": (self.metadata or {}).get("user_id")}

    def template_hints(self) -> dict[str, Any]:
        return thinking_hints(self.thinking.type != "disabled" if self.thinking else None, self.output_config.effort)

    def chat_fields(self) -> dict[str, Any]:
        system = BILLING_LINE.sub("", self.system or "")
        messages = [{"role": "system", "content": system}] if system else []
        for role, turns in groupby(self.messages, lambda turn: turn.role):  # The API makes one turn of them.
            messages += _messages(role, [block for turn in turns for block in turn.content])
        last: dict[str, Any] = messages[-1]
        if last.get("tool_calls") or (last.get("reasoning_content") and not last["content"]):
            raise FieldError("a last message of the assistant's is continued, so it must end in text", "messages")
        if last["role"] == "assistant" and not last["content"]:
            messages.pop()
        answer = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and bool(last["content"]),
            "stop": self.stop_sequences + self.stop,
            "tools": [tool.as_function() for tool in self.tools if tool.type == "custom"],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": answer and {"type": "json_schema", "json_schema": {"schema": answer.definition}},
        }


class MessagesBody(CountBody):
    max_tokens: Count


def _messages(role: str, blocks: list[Block]) -> list[dict[str, Any]]:
    """One turn as a chat's messages. The results of tools come first, since they must follow their calls."""
    texts = [block.text or "" for block in blocks if block.type == "text"]
    message: dict[str, Any] = {"role": role, "content": "\n".join(texts)}
    if thoughts := [block.reasoning() for block in blocks if block.type == "thinking"]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := [block for block in blocks if block.type == "tool_use"]:
        message["tool_calls"] = [
            {"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in calls
        ]
    results = [block.result() for block in blocks if block.type == "tool_result"]
    return [*results, message] if texts or not results else results
