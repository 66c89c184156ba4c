"""A call of `/v1/responses` as a chat. Nothing is stored, so each call brings its whole history."""

import json
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from mixpass.chat.inputs import InputProcessor
from mixpass.chat.params import INPUT, MOST_TOOLS, ChatParams, Content, Count, FieldError, Fields, Text, items
from mixpass.chat.unsupported import log_no_effect
from mixpass.serving.protocol import FORMAT, TranslatedBody, thinking_hints
from mixpass.serving.response_tools import ToolSet

Tools = Annotated[list[dict[str, Any]], items(MOST_TOOLS)]
# A history that began at OpenAI has these. They only record that a hosted tool ran: the answer after them is text.
HOSTED_ITEMS = ("web_search_call", "file_search_call", "mcp_list_tools")


class Item(Fields):
    labels = ("id", "status", "phase", "encrypted_content", "parsed_arguments")
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: Text | None = None
    name: Text | None = None
    namespace: Text | None = None
    arguments: Text | None = None
    input: Text = ""
    output: Content = None
    tools: Tools = Field([])

    @model_validator(mode="before")
    @classmethod
    def _leave_out_hosted(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") in HOSTED_ITEMS:
            log_no_effect("hosted tool's item", given["type"])
            return {"type": "additional_tools"}  # With no tools it adds nothing, and the later items keep their places.
        return given


class TextOptions(Fields):
    labels = ("verbosity",)
    format: dict[str, Any] = Field(default={"type": "text"})


class Reasoning(Fields):
    labels = ("summary", "generate_summary")  # The reasoning comes whole.
    effort: Text | None = None


class ResponsesBody(TranslatedBody):
    origins: ClassVar[dict[str, str]] = {
        r"^messages.*": "input",
        r"^max_completion_tokens": "max_output_tokens",
        FORMAT: "text.format",
        r"^reasoning_effort": "reasoning.effort",
        r"\.(function|allowed_tools)\b": "",
    }
    input: Annotated[
        list[Item],
        items(least=1),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    tools: Tools = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[Text], items()] = Field([])  # Reasoning comes as text, and no hosted tool runs.
    previous_response_id: Any = None
    conversation: Any = None

    @cached_property
    def tool_set(self) -> ToolSet:
        places = {"tools": self.tools} | {f"input[{at}].tools": each.tools for at, each in enumerate(self.input)}
        return ToolSet(places)

    def chat_fields(self) -> dict[str, Any]:
        for name in {"previous_response_id", "conversation"} & self.model_fields_set:
            cause = "this server stores nothing: send the earlier items in input"
            raise FieldError(cause, name, code="unsupported_parameter")
        if "message.output_text.logprobs" in self.include:
            raise FieldError("this route has no log-probabilities", "include", code="unsupported_parameter")
        answer = dict(self.text.format)
        kind = answer.pop("type", None)
        return {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": self.tool_set.functions,
            "tool_choice": self.tool_set.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": kind, kind: answer} if kind == "json_schema" else self.text.format,
        }

    def template_hints(self) -> dict[str, Any]:
        effort = self.reasoning.effort
        return thinking_hints(effort != "none", effort) if effort else {}

    def _as_chat(self, inputs: InputProcessor) -> ChatParams:
        chat = super()._as_chat(inputs)
        if chat.chat_template_kwargs == self.chat_template_kwargs:  # It took no hint, and so will refuse an effort.
            chat.reasoning_effort = self.reasoning.effort
        return chat

    def _messages(self) -> list[dict[str, Any]]:
        """The reasoning, the texts and the calls of one turn are items of their own, and make one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type.endswith("_output"):
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            elif item.type != "additional_tools":
                self._add_to_turn(messages, item)
        return messages

    def _add_to_turn(self, messages: list[dict[str, Any]], item: Item) -> None:
        key = {"reasoning": "reasoning_content", "message": "content"}.get(item.type)
        turn = messages[-1] if messages else {}
        if turn.get("role") != "assistant" or (turn.get(key or "") and not turn["tool_calls"]):
            messages.append(turn := {"role": "assistant", "tool_calls": []})
        if key:
            turn[key] = "\n".join(filter(None, [turn.get(key), item.content or item.summary])) or None
            return
        is_custom = item.type == "custom_tool_call"
        arguments = json.dumps({INPUT: item.input}, ensure_ascii=False) if is_custom else item.arguments
        function = {"name": self.tool_set.shown_name(item.name, item.namespace), "arguments": arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
