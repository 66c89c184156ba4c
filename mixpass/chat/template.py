"""Applies the tokenizer's chat template to a chat's messages, tools and settings."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mixpass.chat.params import ChatParams, FieldError, Message, blaming
from mixpass.chat.tools import offered_tools
from mixpass.hf import tokenizer as hf
from mixpass.hf.tool_formats import Override, ToolFormat, tool_format

TOOLS_PROMPT = "## Tools\n\nYou may call these tools:\n\n{tools}\n\nWrite a call in exactly this form:\n\n{example}"


def chat_template(params: ChatParams, tokenizer: Any) -> str:
    """A tokenizer may have a second template, for chats with tools."""
    if not tokenizer.chat_template:
        raise FieldError("this model has no chat template: ask for a completion, or give --chat-template", "messages")
    return str(tokenizer.get_chat_template(tools=params.tools or None))


def chat_ids(
    params: ChatParams, tokenizer: Any, override: Override = None, check: Callable[[str], object] = len
) -> list[int]:
    """`check` sees the prompt's text first, and can refuse one that would take too long to tokenize."""
    apply = partial(tokenizer.apply_chat_template, **_template_arguments(params, tokenizer, override))
    with blaming("messages", Exception):  # A template raises what it likes.
        text = apply(tokenize=False)
        text.encode()  # A template's settings may hold half of a surrogate pair.
    check(text)
    with blaming("messages", Exception):
        # Not the ids of `text`: a tokenizer may ask that special tokens which a message spells out stay text.
        return list(apply(tokenize=True, return_dict=False, tokenizer_kwargs={"verbose": False}))


def _template_arguments(params: ChatParams, tokenizer: Any, override: Override) -> dict[str, Any]:
    template = chat_template(params, tokenizer)
    calling = tool_format(tokenizer, template, override)
    effort = {"reasoning_effort": params.reasoning_effort} if params.reasoning_effort else {}
    variables = params.chat_template_kwargs | effort
    if unread := variables.keys() - hf.template_variables(template):
        param = name if (name := min(unread)) in effort else f"chat_template_kwargs.{name}"
        raise FieldError("this model's chat template has no such setting", param, code="unsupported_parameter")
    roles = {} if re.search("""['"]developer['"]""", template) else {"developer": "system"}
    messages = [_plain(each) | {"role": roles.get(each.role, each.role)} for each in params.messages]
    if any(each.tool_calls or each.role == "tool" for each in params.messages):
        _write_calls(messages, _form_of_calls(tokenizer, template), calling)
    if (tools := [tool.as_given() for tool in offered_tools(params)]) and hf.takes_tools(template):
        variables["tools"] = tools
    elif tools:
        _describe_tools(messages, tools, calling)
    opens = not params.continue_final_message if params.add_generation_prompt is None else params.add_generation_prompt
    return variables | {
        "conversation": messages,
        "add_generation_prompt": opens,
        "continue_final_message": params.continue_final_message,
    }


def _plain(message: Message) -> dict[str, Any]:
    plain = message.model_dump(exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"})
    return plain if message.reasoning is None else {"reasoning_content": message.reasoning} | plain


def _form_of_calls(tokenizer: Any, template: str) -> type | None:
    """How the template takes the arguments of earlier calls: as a dict, as a str, or not at all. A trial tells."""
    shows_results = False
    for form, arguments in ((dict, {"trial_key": 1}), (str, '{"trial_key": 1}'), (None, None)):
        call = {"id": "trialcall", "type": "function", "function": {"name": "f", "arguments": arguments}}
        trial = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "b"} | ({"tool_calls": [call]} if form else {}),
            {"role": "tool", "content": "trial_result", "tool_call_id": "trialcall", "name": "f"},
        ]
        with suppress(Exception):  # A template raises what it likes.
            text = tokenizer.apply_chat_template(trial, chat_template=template, tokenize=False)
            shows_results |= "trial_result" in text
            if shows_results and "trial_key" in text and "'trial_key'" not in text:
                return form
    if not shows_results:
        raise FieldError("this model's chat template leaves out tools' results: give --chat-template", "messages")
    return None


def _write_calls(messages: list[dict[str, Any]], form: type | None, calling: ToolFormat) -> None:
    count = 0
    for number, message in enumerate(messages):
        functions = [call["function"] for call in message.get("tool_calls", ())]
        if functions and form is None:
            message["content"] += calling.spell([(each["name"], each["arguments"]) for each in functions], count)
            del message["tool_calls"]
        count += len(functions)
        for place, function in enumerate(functions) if form is dict else ():
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
            if not isinstance(function["arguments"], dict):
                raise FieldError(
                    "it must hold a JSON object", f"messages[{number}].tool_calls[{place}].function.arguments"
                )


def _describe_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]], calling: ToolFormat) -> None:
    """The templates of DeepSeek V3 and V3.1 write calls, but leave the list of tools to the system message."""
    if calling.guessed:
        advice = "give another by --chat-template, or name the model's format by --tool-call-parser"
        raise FieldError(f"this model's chat template does not support tools: {advice}", "tools")
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = TOOLS_PROMPT.format(tools=listing, example=calling.spell([("tool_name", '{"argument": "value"}')]))
    if messages[0]["role"] == "system":
        messages[0]["content"] += "\n\n" + text
    else:
        messages.insert(0, {"role": "system", "content": text})
