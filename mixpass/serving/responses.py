"""A call of `/v1/responses` as a chat. Nothing is stored, so each call brings its whole history."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mixpass.chat.choice import Choice
from mixpass.chat.inputs import InputProcessor
from mixpass.chat.params import MOST_TOOLS, ChatParams, Content, Count, FieldError, Fields, Params, Text, items
from mixpass.serving.protocol import GenerationBody

# An error names a chat's field. These patterns rewrite that as the field which the client sent.
ORIGINS = {
    r"^messages.*": "input",
    r"^max_completion_tokens": "max_output_tokens",
    r"^response_format(\.json_schema)?": "text.format",
    r"^reasoning_effort": "reasoning.effort",
    r"\.(function|allowed_tools)\b": "",
}
SHARED = Params.model_fields.keys() - {"response_format"} | {"parallel_tool_calls", "chat_template_kwargs"}


class Item(Fields):
    labels = ("id", "status", "phase", "encrypted_content", "parsed_arguments")
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: Text | None = None
    name: Text | None = None
    arguments: Text | None = None
    output: Content = None


class TextOptions(Fields):
    labels = ("verbosity",)
    format: dict[str, Any] = Field(default={"type": "text"})


class Reasoning(Fields):
    labels = ("summary", "generate_summary")  # The reasoning comes whole.
    effort: Text | None = None


class ResponsesBody(GenerationBody):
    input: Annotated[
        list[Item],
        items(least=1),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: Text | None = None
    n: Literal[1] = 1
    max_output_tokens: Count | None = None
    tools: Annotated[list[dict[str, Any]], items(MOST_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[Literal["reasoning.encrypted_content"]], items()] = Field([])  # It comes as text.
    chat_template_kwargs: dict[str, Any] = Field({})
    previous_response_id: Any = None
    conversation: Any = None


def choices_of(inputs: InputProcessor, body: ResponsesBody) -> list[Choice]:
    for name in {"previous_response_id", "conversation"} & body.model_fields_set:
        raise FieldError(
            "this server stores nothing: send the earlier items in input", name, code="unsupported_parameter"
        )
    if "response_format" in body.model_fields_set:
        raise FieldError("this route takes it as text.format", "response_format", code="unsupported_parameter")
    try:
        return inputs.chat(ChatParams.of(_as_chat(body)), splits_reasoning=True)
    except FieldError as error:
        param = error.param
        for pattern, origin in ORIGINS.items():
            param = param and re.sub(pattern, origin, param)
        raise FieldError(error.cause, param, code=error.code) from error


def _as_chat(body: ResponsesBody) -> dict[str, Any]:
    choice = _nested(body.tool_choice, "function")
    if isinstance(choice, dict) and isinstance(tools := choice.get("tools"), list):
        choice = _nested(choice | {"tools": [_nested(tool, "function") for tool in tools]}, "allowed_tools")
    return body.model_dump(include=SHARED, exclude_unset=True) | {
        "messages": _messages(body),
        "max_completion_tokens": body.max_output_tokens,
        "tools": [_nested(tool, "function") for tool in body.tools],
        "tool_choice": choice,
        "response_format": _nested(body.text.format, "json_schema"),
        "reasoning_effort": body.reasoning.effort,
    }


def _nested(flat: Any, kind: str) -> Any:
    """A chat keeps the keys of a tool, a choice or a format in an object that is named after its type."""
    if not (isinstance(flat, dict) and flat.get("type") == kind):
        return flat
    return {"type": kind, kind: {key: value for key, value in flat.items() if key != "type" and value is not None}}


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    """The reasoning, the text and the calls of one turn are items of their own, and make one message."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in body.input:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
            continue
        key = {"reasoning": "reasoning_content", "message": "content"}.get(item.type)
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(key or ""):
            messages.append({"role": "assistant", "tool_calls": []})
        if key:
            messages[-1][key] = item.content or item.summary
        else:
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
    return messages
