"""The parameters of a chat or a completion, by OpenAI's names, and the error for an invalid one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from mixpass.chat.unsupported import SHAPING_FIELDS, log_no_effect
from mixpass.errors import RequestError

# docs/limits.md has the table of these.
MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 128, 100, 64, 1024
MOST_ITEMS, MOST_KEYS, MOST_TOOLS = 2**15, 256, 1024
VLLM_MODES = {"raw_logprobs": "raw", "processed_logprobs": "processed"}
INPUT = "input"  # the one argument of the function that stands for a custom tool
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class FieldError(RequestError):
    """`param` is the path of the field at fault, and `code` OpenAI's name for the kind of fault."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.cause, self.param, self.code = message, param, code


@contextmanager
def blaming(param: str | None, errors: type[Exception] = RequestError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise FieldError(str(error), param) from error


def _unicode(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _stops(given: Any) -> Any:
    return [] if given == "" else listed(given)


def _prompts(given: Any) -> Any:
    """A text, texts, token ids, or lists of ids, as a list of prompts."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    for prompt in prompts:
        if isinstance(prompt, str):
            _unicode(prompt)
        elif not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
            raise ValueError("it must be a string, a list of token ids, or a list of either")
    return prompts


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in TEXT_PARTS and isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        return text
    raise ValueError('each part must be like {"type": "text", "text": ...}: images, audio and files are not served')


def _joined(content: Any) -> Any:
    return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


Text = Annotated[str, AfterValidator(_unicode)]
Content = Annotated[Text | None, BeforeValidator(_joined)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r'^[^\s<>"\\{}]{1,128}$')]


def items(most: int = MOST_ITEMS, least: int = 0) -> Any:
    """Bounds a list's length. Its validation stops at the first fault."""
    return Field(min_length=least, max_length=most, fail_fast=True)


@cache
def _keys(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


class Fields(BaseModel):
    """A null counts as absent. A key that is no field, no label and not `unsupported` is logged and dropped."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    labels: ClassVar[tuple[str, ...]] = ()  # keys with no bearing on an answer
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}  # keys that are refused, but for these values

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("a JSON object is expected")
        if len(given) > MOST_KEYS:
            raise ValueError(f"the number of its keys is over the limit of {MOST_KEYS}")
        return {name: value for name, value in given.items() if value is not None and cls._keeps(name, value)}

    @classmethod
    def _keeps(cls, name: str, value: Any) -> bool:
        if name in _keys(cls):
            return True
        if name in cls.labels:
            return False
        if name in cls.unsupported:
            return value not in cls.unsupported[name]
        if cls.model_config["extra"] == "allow":
            return True
        log_no_effect("field", name)
        return False

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False)[0]) from None


def check_size(count: int, limit: int, what: str, param: str | None = None) -> None:
    if count > limit:
        raise FieldError(f"{what} is over the limit of {limit:,}", param)


class JsonSchema(Fields):
    labels = ("name", "description", "strict")  # The schema is always enforced.
    unsupported = dict.fromkeys(("type", "properties"), ())  # They belong inside the schema.
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    unsupported = dict.fromkeys(("schema",), ())
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the key json_schema and the type "json_schema" need each other')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Params(Fields):
    unsupported = SHAPING_FIELDS
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: Annotated[list[Stop], items(MOST_STOPS), BeforeValidator(_stops)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")

    # As in vLLM and SGLang.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], items()] = []
    skip_special_tokens: bool = True
    cache_salt: Annotated[Text, Field(min_length=1)] | None = None


class RolloutParams(Params):
    """What a trainer asks of a chat or a completion, by vLLM's and SGLang's names."""

    logprobs_mode: Annotated[
        Literal["raw", "processed"],
        BeforeValidator(lambda given: VLLM_MODES.get(given, given) if isinstance(given, str) else given),
    ] = "raw"
    return_token_ids: bool = False
    return_routed_experts: bool = False


def _refusal(fault: ErrorDetails) -> FieldError:
    path = [part for part in fault["loc"] if part != "[key]"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:] or None
    if fault["type"] == "extra_forbidden":
        return FieldError("it is not supported", param, code="unsupported_parameter")
    return FieldError(fault["msg"].removeprefix("Value error, "), param)


class CompletionParams(RolloutParams):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda given: None if given is False else given)] = None
    add_special_tokens: bool = True


class Function(Fields):
    unsupported = dict.fromkeys(("input_schema",), ())
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False
    input_grammar: Text | None = None  # in Lark, for the one string of a function that stands for a custom tool


class Tool(Fields):
    labels = ("cache_control",)
    type: Literal["function"] = "function"
    function: Function
    _given: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, given: Any, validate: Any) -> Any:
        tool = validate(given)
        tool._given = given
        return tool

    def as_given(self) -> dict[str, Any]:
        """The known keys in their original order. A template prints them, so that order is part of the prompt."""
        shown = _keys(Function) - {"input_grammar"}
        function = {key: value for key, value in self._given["function"].items() if key in shown}
        return {
            key: function if key == "function" else value for key, value in self._given.items() if key in _keys(Tool)
        }


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], items(MOST_TOOLS, 1)]


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_key(self) -> Self:
        for key in ("function", "allowed_tools"):
            if (self.type == key) != (getattr(self, key) is not None):
                raise ValueError(f'the key {key} and the type "{key}" need each other')
        return self


class CalledFunction(Fields):
    labels = ("parsed_arguments",)
    name: Text
    arguments: Annotated[
        Text, BeforeValidator(lambda given: json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else given)
    ] = "{}"


class PastCall(Fields):
    labels = ("index", "provider_specific_fields")
    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    labels = ("parsed", "provider_specific_fields", "annotations", "cache_control")  # Clients add these.
    unsupported = dict.fromkeys(("audio", "function_call", "images", "tools"), ([],))
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field(None, validate_default=True)
    name: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    tool_calls: Annotated[list[PastCall], items(MOST_TOOLS)] = []
    tool_call_id: Text | None = None

    @field_validator("content")
    @classmethod
    def _only_an_assistant_may_omit(cls, content: str | None, info: ValidationInfo) -> str:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("it is required")
        return content or ""


class ChatParams(RolloutParams):
    messages: Annotated[list[Message], items(least=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: Annotated[list[Tool], items(MOST_TOOLS)] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
