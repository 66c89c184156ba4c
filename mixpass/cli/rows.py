"""A row of a batch, or a turn of a chat, read and answered by the server's code."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field
from transformers import GenerationConfig

from mixpass.errors import RequestError
from mixpass.runtime.grammar import make_matcher
from mixpass.serving.choice import Choice
from mixpass.serving.prompts import Prompts
from mixpass.serving.protocol import ApiError, ChatBody, CompletionBody, Message
from mixpass.serving.replies import ChatReply, CompletionReply

# The server's fields that say nothing of an answer. In a row they are the user's own keys, and may hold anything.
LABELS = {"model", "user", "metadata", "safety_identifier", "prompt_cache_key", "stream", "stream_options"}
SETTINGS = {*ChatBody.model_fields, *CompletionBody.model_fields} - LABELS
ROLES = ("system", "developer", "user", "assistant", "tool")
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


class RowChat(ChatBody):
    messages: Annotated[list[RowMessage], Field(min_length=1)]  # type: ignore[assignment]


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise RequestError(str(error)) from error


def read_body(record: dict[str, Any], tokenizer: Any, raw: bool) -> RowChat | CompletionBody:
    """The call that a client would send for this row. An empty cell counts as absent."""
    fields = {key: value for key, value in record.items() if key in SETTINGS and value not in (None, "")}
    if not fields.keys() & {"prompt", "messages"}:
        raise RequestError("the prompt is empty")
    chat = bool(tokenizer.chat_template) and not raw
    if "messages" in fields and not chat:
        raise RequestError('"messages" needs a chat template, which the tokenizer lacks or --raw turned off')
    if chat and "prompt" in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    with _as_request_error():
        return (RowChat if chat else CompletionBody).parse(json.dumps(fields).encode())


def misspelled_settings(records: Iterable[dict[str, Any]]) -> dict[str, str]:
    """Keys that set nothing, each with the setting that it looks like."""
    keys = sorted({key for record in records for key in record} - SETTINGS)
    names = {name: name for name in SETTINGS} | {other: name for name in OTHER_NAMES for other in OTHER_NAMES[name]}
    return {key: name for key in keys if (name := names.get(re.sub("[ -]", "_", key.lower())))}


def check_schema(flags: dict[str, Any], tokenizer: Any) -> None:
    """Before the model loads, so that a broken one is reported at once, and not by every row."""
    if "response_format" in flags:
        constraints = {"json_schema": flags["response_format"]["json_schema"]["schema"]}
        try:
            make_matcher(constraints, tokenizer, len(tokenizer), GenerationConfig(eos_token_id=0), [])
        except RequestError as error:
            raise RequestError(f"--json-schema: {error}") from error


class Rows:
    """A setting is the row's own, or else one of `flags`, or else that of the model's generation config."""

    def __init__(self, prompts: Prompts, flags: dict[str, Any], raw: bool = False) -> None:
        self._prompts, self._flags, self._raw = prompts, dict(flags), raw
        self._response_format = self._flags.pop("response_format", None)

    def start(self, record: dict[str, Any], index: int = 0) -> list[Choice]:
        """Queues the row's sequences, or raises RequestError."""
        prompts = self._prompts
        body = read_body(record | {"response_format": self._format_of(record)}, prompts.tokenizer, self._raw)
        body = body.model_copy(update=self._defaults(body.model_fields_set, index))
        with _as_request_error():
            choices = prompts.chat(body) if isinstance(body, RowChat) else prompts.completion(body)
        if isinstance(body, RowChat):
            self._check_roles(body, choices[0].request.prompt)
        prompts.engine.enqueue([choice.request for choice in choices])
        return choices

    def asks_for_json(self, record: dict[str, Any]) -> bool:
        """For a row that `start` has accepted."""
        return (self._format_of(record) or {"type": "text"})["type"] != "text"

    def _format_of(self, record: dict[str, Any]) -> Any:
        return record.get("response_format") or self._response_format

    def _defaults(self, given: set[str], index: int) -> dict[str, Any]:
        config, flags = self._prompts.engine.model.generation_config, dict(self._flags)
        if "seed" in flags:
            flags["seed"] += index
        if "max_completion_tokens" in given:
            flags.pop("max_tokens", None)
        if not (config.do_sample or {*given, *flags} & {"temperature", "top_p", "top_k", "min_p"}):
            flags["temperature"] = 0
        if config.top_k is None:
            flags.setdefault("top_k", TOP_K)
        return {name: value for name, value in flags.items() if name not in given}

    def _check_roles(self, body: RowChat, ids: list[int]) -> None:
        """Many templates pass over a role that they do not know."""
        for message in (message for message in body.messages if message.role not in ROLES):
            if (message.content or "").strip() not in self._prompts.tokenizer.decode(ids):
                raise RequestError(f'the chat template leaves out a message whose role is "{message.role}"')


def read_on(choice: Choice) -> None:
    """Call it after each step that names the choice's request."""
    choice.read()
    if choice.finish_reason:
        choice.request.engine.finish(choice.request, choice.finish_reason, choice.error)


def result_of(choices: list[Choice]) -> dict[str, Any]:
    """The server's reply, with the first choice's fields at the top."""
    if error := next((choice.error for choice in choices if choice.error), None):
        return failure(error)
    kind = ChatReply if isinstance(choices[0].body, RowChat) else CompletionReply
    reply, answers = json.loads(kind("", choices).whole([choice.take() for choice in choices])), []
    for choice in reply["choices"]:
        fields = choice.pop("message", {}) | choice
        head = {"finish_reason": fields.pop("finish_reason"), "text": fields.pop("content", None) or ""}
        answers.append(
            head | {key: value for key, value in fields.items() if value and key not in ("index", "role", "reasoning")}
        )
    return answers[0] | ({"choices": answers} if len(answers) > 1 else {}) | {"usage": reply["usage"]}


def failure(error: object) -> dict[str, Any]:
    return {"finish_reason": "error", "error": str(error)}
