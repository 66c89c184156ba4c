"""Applies the tokenizer's chat template to a chat's messages, tools and settings."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mixpass.chat.messages import Chat, parse_arguments, with_results_after_calls, with_system_messages_shown
from mixpass.chat.params import ChatParams, FieldError, Message, blaming
from mixpass.chat.tools import offered_tools
from mixpass.hf import tokenizer as hf
from mixpass.hf.control_tokens import ControlTokens, Quote, as_it_is
from mixpass.hf.tool_formats import DSML, Override, ToolFormat, tool_format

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
    template = chat_template(params, tokenizer)
    prompt = _Prompt(params, tokenizer, template, tool_format(tokenizer, template, override))
    text = prompt.render(as_it_is)
    check(text)
    if getattr(tokenizer, "allow_control_tokens", False) and not hf.sanitizes_every_turn(tokenizer):
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    with blaming("messages", Exception):
        return ControlTokens(tokenizer, template).encode(text, prompt.render)


class _Prompt:
    """A chat's inputs, checked and in the form that its template takes."""

    def __init__(self, params: ChatParams, tokenizer: Any, template: str, calling: ToolFormat) -> None:
        self._tokenizer, self._calling, self._variables = tokenizer, calling, _variables(params, template)
        self._tools, self._lists_tools = [tool.as_given() for tool in offered_tools(params)], hf.takes_tools(template)
        if self._tools and not self._lists_tools and calling.guessed:
            advice = "give another by --chat-template, or name the model's format by --tool-call-parser"
            raise FieldError(f"this model's chat template does not support tools: {advice}", "tools")
        continues = params.continue_final_message
        opens = not continues if params.add_generation_prompt is None else params.add_generation_prompt
        self._ending = {"add_generation_prompt": opens, "continue_final_message": continues}
        # In DeepSeek's own sense, a developer is a kind of user. In OpenAI's, it gives standing instructions.
        has_developer = re.search("""['"]developer['"]""", template) and calling.syntax != DSML
        roles = {} if has_developer else {"developer": "system"}
        chat = [_plain(each) | {"role": roles.get(each.role, each.role)} for each in params.messages]
        has_calls = any(each.tool_calls or each.role == "tool" for each in params.messages)
        self._form = _form_of_calls(tokenizer, template) if has_calls else str
        if self._form is dict:
            parse_arguments(chat)
        self._chat = with_results_after_calls(chat, calling)

    def render(self, quote: Quote) -> str:
        def apply(chat: Chat) -> str:
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **variables, **self._ending))

        with blaming("messages", Exception):  # A template raises what it likes.
            variables = {name: quote(value) for name, value in self._variables.items()}
            chat, tools = [self._quoted(message, quote) for message in self._chat], quote(self._tools)
            if self._form is None:
                _spell_calls(chat, self._calling)
            if tools and self._lists_tools:
                variables["tools"] = tools
            elif tools:
                _describe_tools(chat, tools, self._calling)
            text = apply(with_system_messages_shown(chat, apply))
            text.encode()  # A template's settings may hold half of a surrogate pair.
        return text

    def _quoted(self, message: dict[str, Any], quote: Quote) -> dict[str, Any]:
        """The model's own words may hold its markup, such as <think>. Its calls' arguments are data."""
        is_own = message["role"] == "assistant" and not hf.sanitizes_every_turn(self._tokenizer)
        kept = ["content", "reasoning", "reasoning_content"] if is_own else []
        kept += ["role"] if message["role"].isidentifier() else []  # A batch job may make up roles.
        return message | quote({key: value for key, value in message.items() if key not in kept})


def _variables(params: ChatParams, template: str) -> dict[str, Any]:
    effort = {"reasoning_effort": params.reasoning_effort} if params.reasoning_effort else {}
    variables = params.chat_template_kwargs | effort
    if unread := variables.keys() - hf.template_variables(template):
        param = name if (name := min(unread)) in effort else f"chat_template_kwargs.{name}"
        raise FieldError("this model's chat template has no such setting", param, code="unsupported_parameter")
    return variables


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


def _spell_calls(chat: Chat, calling: ToolFormat) -> None:
    """For a template that does not print earlier calls."""
    count = 0
    for message in chat:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            message["content"] += calling.spell([(each["name"], each["arguments"]) for each in functions], count)
            count += len(functions)


def _describe_tools(chat: Chat, tools: list[dict[str, Any]], calling: ToolFormat) -> None:
    """The templates of DeepSeek V3 and V3.1 write calls, but leave the list of tools to the system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = TOOLS_PROMPT.format(tools=listing, example=calling.spell([("tool_name", '{"argument": "value"}')]))
    if chat[0]["role"] == "system":
        chat[0]["content"] += "\n\n" + text
    else:
        chat.insert(0, {"role": "system", "content": text})
