"""Anthropic's Messages API through the official SDK. The chat route and the unmodified model are its oracles."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.serving.support import CONTEXT, TOOLS_TEMPLATE, expected, script, text_of, tokenizer

ASK = [{"role": "user", "content": "Q"}]
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"fast": {"type": "boolean"}}, "required": ["fast"]}
TOOLS = [{"name": name, "input_schema": SCHEMA | {"additionalProperties": False}} | CACHED for name in ("dry", "wet")]
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def call(name, arguments='{"fast": true}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(autouse=True)
def template(monkeypatch):
    monkeypatch.setattr(tokenizer(), "chat_template", TOOLS_TEMPLATE)


def create(served, stream=False, **asked):
    asked = {"model": "org/tiny", "messages": ASK, "max_tokens": 300, "extra_body": {"temperature": 0}} | asked
    if not stream:
        return served.anthropic.messages.create(**asked)
    with served.anthropic.messages.stream(**asked) as events:
        return events.get_final_message()


def gist(message):
    return [getattr(block, {"tool_use": "name"}.get(block.type, block.type)) for block in message.content]


@both_ways
def test_an_answer_and_its_usage(served, stream):
    system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stream};"}]
    system += [{"type": "text", "text": text} | CACHED for text in (f"{stream}", "b")]
    prompt = f"<system>{stream}\nb<user>Q<assistant>"
    asked = {"system": system, "metadata": {"user_id": f"usage {stream}"}}
    first, second = (create(served, stream, max_tokens=9, **asked) for _ in range(2))
    assert (gist(first), first.stop_reason) == ([text_of(expected(prompt, 9))], "max_tokens")
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (len(prompt), 0)
    hit = (len(prompt) - 1) // 4 * 4
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (len(prompt) - hit, hit)
    counted = served.anthropic.messages.count_tokens(model="org/tiny", messages=ASK, system=system)
    assert (counted.input_tokens, second.usage.output_tokens) == (len(prompt), 9)


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_round_trip_keeps_the_order_of_the_blocks(served, monkeypatch, stream, display):
    script(monkeypatch, f"hé</think>A{call('dry')}B{call('wet')}")
    reply = create(served, stream, tools=TOOLS, thinking={"type": "adaptive", "display": display})
    assert gist(reply) == ["hé" * (display != "omitted"), "A", "dry", "B", "wet"] and reply.stop_reason == "tool_use"
    dry, wet = reply.content[2::2]
    assert dry.input == wet.input == {"fast": True}
    results = [
        {"type": "tool_result", "tool_use_id": dry.id, "content": [{"type": "text", "text": "ok"}]},
        {"type": "tool_result", "tool_use_id": wet.id, "content": "no", "is_error": True},
        {"type": "text", "text": "More"},
    ]
    prompts = script(monkeypatch, "Done.")
    history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    last = create(served, stream, tools=[*TOOLS, {"type": "web_search_20250305", "name": "web"}], messages=history)
    calls = "".join(f'{{"name": "{name}", "arguments": {{"fast": true}}}}' for name in ("dry", "wet"))
    assert prompts == [f"dry;wet;<user>Q<assistant>héA\nB{calls}<tool>Trueok<tool>TrueError: no<user>More<assistant>"]
    assert (gist(last), last.stop_reason) == (["Done."], "end_turn")


def test_every_event_is_as_the_sdk_declares_it(served, monkeypatch):
    big = '{"fast": 123456789012345678901234567890}'
    script(monkeypatch, f"hm</think>A{call('dry', big)}")
    body = {"messages": ASK, "max_tokens": 300, "temperature": 0, "tools": TOOLS} | THINKS
    whole = Message.model_validate(served.http.post("/v1/messages", json=body).json())
    frames = [
        each.split("\n") for each in served.http.post("/v1/messages", json=body | {"stream": True}).text.split("\n\n")
    ]
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    frames = [frame for frame in frames[:-1] if frame[0] != "event: ping"]
    events = [adapter.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    outline = [(event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"]
    blocks = [(f"content_block_{stage}", index) for index in range(3) for stage in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert whole.content[2].input == json.loads(events[-4].delta.partial_json) == json.loads(big)


@pytest.mark.parametrize(
    ("choice", "blocks"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ["dry"]),
        ({"type": "any"}, ["dry", "dry"]),
        ({"type": "tool", "name": "wet"}, ["wet"]),
        ({"type": "none"}, [f"{call('dry')}\n{call('dry')}"]),
    ],
)
def test_tool_choice(served, monkeypatch, choice, blocks):
    script(monkeypatch, f"{call('dry')}\n{call('dry')}")
    assert gist(create(served, tools=TOOLS, tool_choice=choice)) == blocks


@both_ways
@pytest.mark.parametrize(
    ("stops", "text", "stop"), [(["d", "bc"], "a", "bc"), (["b<end>"], "a", "b<end>"), (["x"], "abcd", None)]
)
def test_the_stop_sequence_is_named(served, monkeypatch, stream, stops, text, stop):
    script(monkeypatch, "ab" if stop == "b<end>" else "abcd")
    reply = create(served, stream, stop_sequences=stops)
    assert (gist(reply), reply.stop_sequence) == ([text], stop)
    assert reply.stop_reason == ("stop_sequence" if stop else "end_turn")


@pytest.mark.parametrize(
    ("asked", "prompt"),
    [
        (THINKS | {"output_config": {"effort": "high"}}, "<user>Q<assistant><think>"),
        ({"thinking": {"type": "disabled"}}, "<user>Q<assistant>"),
        ({"messages": [*ASK, *ASK, {"role": "assistant", "content": "So"}]}, "<user>Q\nQ<assistant>So"),
        ({"messages": [*ASK, {"role": "assistant", "content": []}]}, "<user>Q<assistant>"),
    ],
)
def test_prompts(served, monkeypatch, asked, prompt):
    prompts = script(monkeypatch, "")
    assert create(served, **asked).content == [] and prompts == [prompt]


def test_a_typed_answer_and_a_call_that_only_warms_the_cache(served):
    answer = {"format": {"type": "json_schema", "schema": TOOLS[0]["input_schema"]}}
    assert json.loads(create(served, output_config=answer).content[0].text).keys() == {"fast"}
    warming = create(served, system="only to warm the cache", max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(served, system="only to warm the cache", max_tokens=1).usage.cache_read_input_tokens > 40


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        (user(IMAGE), "messages[0].content[0]: a block of type 'image'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "images"),
        (user({"type": "text"}), "needs the key text"),
        (user({"type": "thinking", "thinking": "a"}), "cannot hold a thinking block"),
        (user({"type": "text", "text": "a" * CONTEXT}), "prompt is too long"),
        ({"tools": [{"name": "f"}]}, "tools[0]: a tool needs"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: it is not supported"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}, "output_config.format: "),
    ],
)
def test_a_bad_field_is_named(served, body, words):
    response = served.http.post("/v1/messages", json={"messages": ASK, "max_tokens": 1} | body)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error" and words in response.json()["error"]["message"]


def test_models_and_errors_in_anthropics_shape(served, monkeypatch):
    (card,) = served.anthropic.models.list()
    assert (card.id, card.type, card.max_input_tokens) == ("org/tiny", "model", CONTEXT)
    with pytest.raises(anthropic.NotFoundError) as caught:
        create(served, model="other")
    assert caught.value.body["error"]["type"] == "not_found_error"
    monkeypatch.setattr("mixpass.chat.choice.Choice._read", lambda choice: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        create(served, stream=True)
