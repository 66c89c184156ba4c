"""A chat's messages and settings, as the tokenizer's template takes them."""

import re
from typing import Any

from mixpass.hf import tokenizer as hf
from mixpass.serving.protocol import ApiError, ChatBody


def template_variables(tokenizer: Any) -> set[str]:
    """Those that a call may set. It raises if the template is not valid Jinja."""
    return hf.template_variables(tokenizer.get_chat_template())


def template_arguments(body: ChatBody, tokenizer: Any) -> dict[str, Any]:
    """The keywords of `apply_chat_template`."""
    if not tokenizer.chat_template:
        raise ApiError("this model has no chat template: use /v1/completions, or --chat-template", "messages")
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    variables = body.chat_template_kwargs | effort
    if unread := variables.keys() - template_variables(tokenizer):
        param = name if (name := min(unread)) in effort else f"chat_template_kwargs.{name}"
        raise ApiError("this model's chat template has no such setting", param, code="unsupported_parameter")
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    roles = {} if re.search("""['"]developer['"]""", tokenizer.get_chat_template()) else {"developer": "system"}
    opens = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return variables | {
        "conversation": [each | {"role": roles.get(each["role"], each["role"])} for each in messages],
        "add_generation_prompt": opens,
        "continue_final_message": body.continue_final_message,
    }
