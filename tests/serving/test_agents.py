"""Typed answers, tools and reasoning through the official client, by chat and by `/v1/responses`."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving.support import TOOLS_TEMPLATE, expected, ids_of, script, serving, text_of, tokenizer

THINKS = {"extra_body": {"chat_template_kwargs": {"thinking": True}}}
ASK = [{"role": "user", "content": "Q"}]


class Paint(pydantic.BaseModel):
    colour: Literal["red", "green"]
    coats: int = pydantic.Field(ge=1, le=9)


class Dry(pydantic.BaseModel):
    fast: bool


TOOLS = [openai.pydantic_function_tool(Paint), openai.pydantic_function_tool(Dry)]
PAINT, DRY = '{"colour": "red", "coats": 2}', '{"fast": true}'
CALLS = "".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>\n'
    for name, text in [("Paint", PAINT), ("Dry", DRY)]
)
ROUND_TRIP = (
    f'Paint;Dry;<user>Q<assistant>hmWait.{{"name": "Paint", "arguments": {PAINT}}}{{"name": "Dry", "arguments": {DRY}}}'
    "<tool>TruePaint<tool>TrueDry<assistant>"
)


@pytest.fixture(autouse=True)
def template(monkeypatch):
    monkeypatch.setattr(tokenizer(), "chat_template", TOOLS_TEMPLATE)


def chat(served, stream=False, **asked):
    asked = {"model": "org/tiny", "messages": ASK, "temperature": 0} | asked
    if not stream:
        return served.client.chat.completions.parse(**asked).choices[0]
    with served.client.chat.completions.stream(**asked) as events:
        return events.get_final_completion().choices[0]


def respond(served, stream=False, **asked):
    asked = {"model": "org/tiny", "input": ASK, "temperature": 0} | asked
    if not stream:
        return served.client.responses.parse(**asked)
    with served.client.responses.stream(**asked) as events:
        return events.get_final_response()


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_random_model_gives_a_typed_answer(served, stream):
    choice = chat(served, stream, response_format=Paint)
    assert isinstance(choice.message.parsed, Paint) and choice.finish_reason == "stop"
    assert respond(served, stream, text_format=Paint).output_parsed == choice.message.parsed


def test_json_mode_and_completions(served, monkeypatch):
    typed = {"response_format": {"type": "json_schema", "json_schema": {"schema": Dry.model_json_schema()}}}
    for choice in served.complete(prompt=["a", "b"], n=2, temperature=1, max_tokens=200, extra_body=typed).choices:
        Dry.model_validate_json(choice.text)
    script(monkeypatch, '{"a": "<think>"}, and more')
    assert chat(served, response_format={"type": "json_object"}).message.content == '{"a": "<think>"}'


@both_ways
def test_a_round_trip_by_chat(served, monkeypatch, stream):
    script(monkeypatch, "hm</think>\nWait.\n" + CALLS)
    choice = chat(served, stream, tools=TOOLS, **THINKS)
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("hm", "Wait.", "tool_calls")
    assert calls_of(choice) == [("Paint", PAINT), ("Dry", DRY)] and len({call.id for call in message.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in message.tool_calls]
    prompts = script(monkeypatch, "Done.")
    last = chat(served, stream, tools=TOOLS, messages=[*ASK, message, *results])
    assert (prompts, last.message.content, last.finish_reason) == ([ROUND_TRIP], "Done.", "stop")


@both_ways
def test_a_round_trip_by_responses(served, monkeypatch, stream):
    script(monkeypatch, "hm</think>\nWait.\n" + CALLS)
    reply = respond(served, stream, tools=TOOLS, **THINKS)
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("hm", "Wait.", "completed")
    assert [call.parsed_arguments for call in calls] == [Paint(colour="red", coats=2), Dry(fast=True)]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in calls]
    prompts = script(monkeypatch, "Done.")
    last = respond(served, stream, tools=TOOLS, input=[*ASK, *reply.output, *results])
    assert (prompts, last.output_text) == ([ROUND_TRIP], "Done.")


@pytest.mark.parametrize(("limit", "status"), [(300, "completed"), (14, "incomplete")])
def test_every_event_is_as_the_client_declares_it(served, monkeypatch, limit, status):
    prompts = script(monkeypatch, "<think>é</think>Wait." + CALLS if limit > 14 else "x" * 20)
    body = {
        "input": "Q",
        "instructions": "S",
        "tools": [{"type": "function", "name": "Dry", "parameters": None, "strict": None}],
    }
    body |= {"max_output_tokens": limit, "temperature": 0, "store": True, "truncation": "disabled", "include": []}
    whole = Response.model_validate(served.http.post("/v1/responses", json=body).json())
    frames = served.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")[:-1]
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(frame.partition("data: ")[2]) for frame in frames]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type, whole.status) == ("response.created", f"response.{status}", status)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert prompts[0] == "Dry;<system>S<user>Q<assistant>" and whole.usage.input_tokens == len(prompts[0])


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"Paint", "Dry"}),
        ({"tool_choice": {"type": "function", "function": {"name": "Paint"}}}, {"Paint"}),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}}
            | {"parallel_tool_calls": False},
            {"Dry"},
        ),
    ],
)
def test_a_random_model_is_forced_to_call(served, asked, names):
    choice = chat(served, tools=TOOLS, **asked)
    (call,) = choice.message.tool_calls
    assert type(call.function.parsed_arguments).__name__ in names
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize(
    ("asked", "said", "content", "calls"),
    [
        ({"tool_choice": "required"}, CALLS[:-1], None, 2),
        ({"parallel_tool_calls": False}, CALLS, None, 1),
        ({"tool_choice": "none"}, CALLS, CALLS, 0),
        ({"response_format": Dry}, CALLS[:-1], None, 2),
        ({"response_format": Dry}, "\n\n" + DRY + "!", DRY, 0),
        ({}, "<tool_call>{oh}</tool_call>", "<tool_call>{oh}</tool_call>", 0),
    ],
)
def test_each_choice_after_reasoning(served, monkeypatch, asked, said, content, calls):
    script(monkeypatch, "{</think>" + said)
    choice = chat(served, tools=TOOLS, **asked, **THINKS)
    assert (choice.message.reasoning, choice.message.content) == ("{", content)
    assert calls_of(choice) == [("Paint", PAINT), ("Dry", DRY)][:calls]


def test_a_plain_chat_keeps_its_reasoning_in_content_unless_asked(served, monkeypatch):
    plain = respond(served, max_output_tokens=9)
    assert plain.output_text == text_of(expected("<user>Q<assistant>", 9))
    with serving(splits_reasoning=True) as splitting:
        script(monkeypatch, "hm</think>\n A\n")
        kept, split = chat(served, **THINKS).message, chat(splitting, **THINKS).message
    assert (kept.content, kept.model_extra) == ("hm</think>\n A\n", {})
    assert (split.reasoning_content, split.content) == ("hm", " A\n")


def test_special_tokens_reach_the_parser(monkeypatch):
    marked = type(tokenizer())(
        tokenizer_object=tokenizer().backend_tokenizer, eos_token="<end>", chat_template=TOOLS_TEMPLATE
    )
    marked.add_tokens(["<tool_call>", "</tool_call>", "<hidden>"], special_tokens=True)
    monkeypatch.setattr("tests.serving.support.tokenizer", lambda: marked)
    with serving() as served:
        script(monkeypatch, "A<hidden>" + CALLS.replace("coats", 'x": "<hidden>", "coats'))
        lax = [{"type": "function", "function": {"name": name}} for name in ("Paint", "Dry")]
        (choice,) = served.chat(messages=ASK, tools=lax).choices
    assert ids_of("<tool_call>") == [257] and (choice.message.content, json.loads(calls_of(choice)[1][1])) == (
        "A",
        {"fast": True},
    )
    assert json.loads(calls_of(choice)[0][1])["x"] == "<hidden>"
