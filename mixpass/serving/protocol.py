"""What a client may send, and the error that it gets for anything else."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 128, 100, 64, 1024
# Values that ask for nothing, and so count as absent. Most are of features that the server lacks.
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
    "service_tier": ("auto", "default"),
    "store": (False,),
    "include_obfuscation": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "stop": ("",),
}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _unicode(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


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


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("a JSON object is expected")
        return {name: value for name, value in given.items() if value not in (None, *IDLE_VALUES.get(name, ()))}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Fields):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(listed)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}

    # As in vLLM and SGLang.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    skip_special_tokens: bool = True

    # Labels, which have no bearing on an answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(raw))
        except ValidationError as error:
            raise _refusal(error.errors()[0]) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not JSON: {error}") from None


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


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_joined)]
    name: Text | None = None
    reasoning_content: Text | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
