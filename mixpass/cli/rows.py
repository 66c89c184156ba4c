"""From a row of a batch job, or a turn of a chat, to the chat layer's parameters, and from its answer to a result."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, ConfigDict, Field
from transformers import GenerationConfig

from mixpass.chat.choice import Choice
from mixpass.chat.inputs import InputProcessor
from mixpass.chat.outputs import choice_json, usage_json
from mixpass.chat.params import ChatParams, CompletionParams, Message
from mixpass.errors import RequestError
from mixpass.runtime.grammar import make_matcher

SETTINGS = {*ChatParams.model_fields, *CompletionParams.model_fields}
ROLES = get_args(Message.model_fields["role"].annotation)
# Keys that people expect to set something, by the setting that does it.
OTHER_NAMES = {
    "max_tokens": ("max_new_tokens", "max_output_tokens", "max_length"),
    "messages": ("system", "system_prompt", "instructions"),
    "response_format": ("json_schema", "guided_json"),
    "stop": ("stop_strings", "stop_sequences"),
    "n": ("num_return_sequences",),
    "temperature": ("do_sample",),
    "chat_template_kwargs": ("thinking", "enable_thinking"),
}
TOP_K = 50  # transformers' own, for a generation config that has none


class RowMessage(Message):
    """A template may know more roles and keys than OpenAI's API has."""

    model_config = ConfigDict(extra="allow")
    role: Annotated[str, AfterValidator(lambda role: role.lower() if role.lower() in ROLES else role)]  # type: ignore[assignment]


class RowChat(ChatParams):
    messages: Annotated[list[RowMessage], Field(min_length=1)]  # type: ignore[assignment]


def read_params(record: dict[str, Any], tokenizer: Any, raw: bool) -> RowChat | CompletionParams:
    """A row's settings as a chat, or as a completion if it gets no chat template. An empty cell counts as absent."""
    fields = {key: value for key, value in record.items() if key in SETTINGS and value not in (None, "", {})}
    if not fields.keys() & {"prompt", "messages"}:
        raise RequestError("the prompt is empty")
    chat = bool(tokenizer.chat_template) and not raw
    if "messages" in fields and not chat:
        raise RequestError('"messages" needs a chat template, which the tokenizer lacks or --raw turned off')
    if chat and "prompt" in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    return (RowChat if chat else CompletionParams).of(fields)


def misspelled_settings(records: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Keys that set nothing, each with the setting that it looks like."""
    keys = sorted({key for record in records for key in record} - SETTINGS)
    names = {name: name for name in SETTINGS} | {other: name for name in OTHER_NAMES for other in OTHER_NAMES[name]}
    return {key: name for key in keys if (name := names.get(re.sub("[ -]", "_", key.lower())))}


def check_schema(schema: dict[str, Any], tokenizer: Any) -> None:
    try:
        make_matcher({"json_schema": schema}, tokenizer, len(tokenizer), GenerationConfig(eos_token_id=0), [])
    except RequestError as error:
        raise RequestError(f"--json-schema: {error}") from error


class Rows:
    """A setting is the row's own, or else one of `flags`, or else that of the model's generation config."""

    def __init__(self, inputs: InputProcessor, flags: dict[str, Any], raw: bool) -> None:
        self.engine, self._inputs, self._flags, self._raw = inputs.engine, inputs, flags, raw

    def start(self, record: dict[str, Any], index: int = 0) -> list[Choice]:
        """Queues the row's sequences, or raises RequestError."""
        inputs, params = self._inputs, read_params(record, self._inputs.tokenizer, self._raw)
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
