"""From a row of a batch job, or a turn of a chat, to the chat layer's parameters, and from its answer to a result."""

import json
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, ConfigDict, Field
from transformers import GenerationConfig

from mixpass.chat.choice import Choice
from mixpass.chat.inputs import InputProcessor
from mixpass.chat.outputs import choice_json, usage_json
from mixpass.chat.params import ChatParams, CompletionParams, Message, blaming
from mixpass.cli.cells import plain_number
from mixpass.errors import RequestError
from mixpass.runtime.grammar import make_matcher

ROLES = get_args(Message.model_fields["role"].annotation)
TOP_K = 50  # transformers' own, for a generation config that has none


class RowMessage(Message):
    """A template may know more roles and keys than OpenAI's API has."""

    model_config = ConfigDict(extra="allow")
    role: Annotated[str, AfterValidator(lambda role: role.lower() if role.lower() in ROLES else role)]  # type: ignore[assignment]


class RowChat(ChatParams):
    messages: Annotated[list[RowMessage], Field(min_length=1)]  # type: ignore[assignment]


def read_params(
    call: dict[str, Any], tokenizer: Any, raw: bool, system: str | None = None
) -> RowChat | CompletionParams:
    """A row's settings as a chat, or as a completion if it gets no chat template. An empty cell counts as absent.

    `system` opens a chat that has no system message of its own.
    """
    fields = {key: value for key, given in call.items() if (value := plain_number(key, given)) not in (None, "", {})}
    if not fields.keys() & {"prompt", "messages"}:
        raise RequestError("the prompt is empty")
    if raw or not tokenizer.chat_template:
        for key in sorted(fields.keys() & {"messages", "system_prompt"}):
            raise RequestError(f'"{key}" needs a chat template, which the tokenizer lacks or --raw turned off')
        return CompletionParams.of(fields)
    if "prompt" in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    own, params = fields.pop("system_prompt", None), RowChat.of(fields)
    if params.messages[0].role == "system":
        if own:
            raise RequestError('"system_prompt" and the first of "messages" are both a system message: keep one')
    elif own or system:
        with blaming("system_prompt"):
            params.messages.insert(0, RowMessage.of({"role": "system", "content": own or system}))
    return params


def check_schema(schema: dict[str, Any], tokenizer: Any) -> None:
    try:
        make_matcher({"json_schema": schema}, tokenizer, len(tokenizer), GenerationConfig(eos_token_id=0), [])
    except RequestError as error:
        raise RequestError(f"--json-schema: {error}") from error


class Rows:
    """A setting is the row's own, or else one of `flags`, or else that of the model's generation config."""

    def __init__(self, inputs: InputProcessor, flags: dict[str, Any], raw: bool, system: str | None) -> None:
        self.engine, self._inputs, self._flags = inputs.engine, inputs, flags
        self._raw, self._system = raw, system

    def start(self, call: dict[str, Any], index: int = 0) -> list[Choice]:
        """Queues the row's sequences, or raises RequestError."""
        inputs, params = self._inputs, read_params(call, self._inputs.tokenizer, self._raw, self._system)
        params = params.model_copy(update=self._defaults(params.model_fields_set, index))
        choices = inputs.chat(params) if isinstance(params, RowChat) else inputs.completion(params)
        if isinstance(params, RowChat):
            self._check_roles(params, choices[0].request.prompt)
        self.engine.enqueue([choice.request for choice in choices])
        return choices

    def _defaults(self, given: set[str], index: int) -> dict[str, Any]:
        config, flags = self.engine.model.generation_config, dict(self._flags)
        if "seed" in flags:
            flags["seed"] += index
        if "max_completion_tokens" in given:
            flags.pop("max_tokens", None)
        if not (config.do_sample or {*given, *flags} & {"temperature", "top_p", "top_k", "min_p"}):
            flags["temperature"] = 0
        if config.top_k is None:
            flags.setdefault("top_k", TOP_K)
        return {name: value for name, value in flags.items() if name not in given}

    def _check_roles(self, params: RowChat, ids: list[int]) -> None:
        """Refuses a message that the template dropped, as many do with a role that they do not know."""
        for message in (message for message in params.messages if message.role not in ROLES):
            if (message.content or "").strip() not in self._inputs.tokenizer.decode(ids):
                raise RequestError(f'the chat template leaves out a message whose role is "{message.role}"')


def result_of(choices: list[Choice]) -> dict[str, Any]:
    """A row's result, with the first choice's fields at the top."""
    if error := next((choice.error for choice in choices if choice.error), None):
        return failure(error)
    answers, usage = [], usage_json(choices, sum(len(choice.offsets) for choice in choices))
    whole = json.dumps([choice_json(choice.take()) for choice in choices], default=list)
    for choice in json.loads(whole):
        fields = choice.pop("message", {}) | choice
        head = {"finish_reason": fields.pop("finish_reason"), "text": fields.pop("content", None) or ""}
        answers.append(
            head | {key: value for key, value in fields.items() if value and key not in ("index", "role", "reasoning")}
        )
    return answers[0] | ({"choices": answers} if len(answers) > 1 else {}) | {"usage": usage}


def failure(error: object) -> dict[str, Any]:
    return {"finish_reason": "error", "error": str(error)}
