"""What a client may send, and the error that it gets for anything else."""

import json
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

# docs/limits.md has the table of these.
MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 128, 100, 64, 1024
MOST_VALUES, MOST_STRINGS, MOST_CONTAINERS = 2**21, 2**19, 2**18  # in a body
MOST_ITEMS, MOST_KEYS, MOST_TOOLS = 2**15, 256, 1024
SLICE = 2**14  # bytes of a body that are counted at once, between which other threads run
# Values that ask for nothing, and so count as absent where the field is not served.
IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "background": (False,),
    "truncation": ("disabled",),
    "best_of": (1,),
    "suffix": ("",),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.cause, self.status, self.param, self.code = message, status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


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


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('each part must be {"type": "text", "text": ...}: images, audio and files are not served')
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, AfterValidator(_unicode)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
ToolName = Annotated[str, Field(pattern=r'^[^\s<>"\\{}]{1,128}$')]


def items(most: int = MOST_ITEMS, least: int = 0) -> Any:
    """For a list, whose validation ends at its first fault."""
    return Field(min_length=least, max_length=most, fail_fast=True)


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    labels: ClassVar[tuple[str, ...]] = ()  # keys with no bearing on an answer

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("a JSON object is expected")
        if len(given) > MOST_KEYS:
            raise ValueError(f"the number of its keys is over the limit of {MOST_KEYS}")
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.labels
            if value not in IDLE_VALUES.get(name, ()) or name in cls.model_fields
        }

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _check_size(raw)
        try:
            # The hooks let other threads run during a long list of numbers.
            return cls.of(json.loads(raw, parse_int=lambda text: int(text), parse_float=lambda text: float(text)))
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not JSON: {error}") from None

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False)[0]) from None


def check_size(count: int, limit: int, what: str, param: str | None = None) -> None:
    if count > limit:
        raise ApiError(f"{what} is over the limit of {limit:,}", param)


def _check_size(raw: bytes) -> None:
    """Parsed, a body of many small values takes 30 times its size, and no other thread runs meanwhile."""
    quotes = containers = commas = 0
    escape = b""
    for start in range(0, len(raw) if len(raw) > MOST_CONTAINERS else 0, SLICE):
        part = (escape + raw[start : start + SLICE]).replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        pieces = part.replace(b'\\"', b"").split(b'"')
        bare = b"".join(pieces[quotes % 2 :: 2])  # What is inside strings does not count.
        quotes += len(pieces) - 1
        containers += bare.count(b"[") + bare.count(b"{")
        commas += bare.count(b",")
        check_size(quotes // 2, MOST_STRINGS, "the number of strings in the body")
        check_size(containers, MOST_CONTAINERS, "the number of lists and objects in the body")
        check_size(commas, MOST_VALUES, "the number of values in the body")


class StreamOptions(Fields):
    labels = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Fields):
    labels = ("name", "description", "strict")  # The schema is always enforced.
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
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


class Body(Fields):
    labels = ("store", "verbosity", "service_tier", "prompt_cache_retention")
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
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

    # Labels, which have no bearing on an answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None


def _refusal(fault: ErrorDetails) -> ApiError:
    path = [part for part in fault["loc"] if part != "[key]"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:] or None
    if fault["type"] == "extra_forbidden":
        return ApiError("this server does not support it", param, code="unsupported_parameter")
    return ApiError(fault["msg"].removeprefix("Value error, "), param)


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda given: None if given is False else given)] = None
    add_special_tokens: bool = True


class Function(Fields):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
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
        """A template prints it, so the order of its keys is part of the prompt."""
        return self._given


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], items(MOST_TOOLS, 1)]


class ToolChoice(Fields):
    """Any of its forms."""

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
    labels = ("parsed", "provider_specific_fields")  # Clients add these to a reply, and send it back.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text | None, BeforeValidator(_joined)] = Field(None, validate_default=True)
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


class ChatBody(Body):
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


class TokenizeBody(ChatBody):
    messages: Annotated[list[Message], items()] = []
    prompt: Text | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Annotated[list[int], items(MOST_VALUES)]
