"""What coding agents send, and what they need back."""

import copy
import json
import threading

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from mixpass.chat import unsupported
from mixpass.chat.params import Tool
from mixpass.serving import server
from mixpass.serving.responses import ResponsesBody
from tests.serving.support import CONTEXT, TOOLS_TEMPLATE, script, tokenizer

ASK = [{"role": "user", "content": "Q"}]
ROUTES = {
    "completions": {"prompt": "Q"},
    "chat/completions": {"messages": ASK},
    "responses": {"input": ASK},
    "messages": {"messages": ASK},
}
FIND = {"type": "function", "name": "find", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
TOOLS = [
    FIND,
    {"type": "web_search"},
    {"type": "namespace", "name": "fs", "description": "Files.", "tools": [FIND, PATCH]},
]
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
def template(monkeypatch):
    monkeypatch.setattr(tokenizer(), "chat_template", TOOLS_TEMPLATE)
    monkeypatch.setattr(unsupported, "_noticed", set())


def post(served, route, **fields):
    return served.http.post(f"/v1/{route}", json=ROUTES[route] | {"max_tokens": 1, "temperature": 0} | fields)


@every_route
def test_an_unknown_field_is_logged_once(served, caplog, route):
    assert all(post(served, route, **{"new\nthing": 1}, service_tier="auto").is_success for _ in range(2))
    (line,) = caplog.messages
    assert r"'new\nthing'" in line


def test_unknown_fields_fill_neither_the_log_nor_the_prompt(caplog):
    for number in range(2 * unsupported.MOST_NOTICES):
        tool = Tool.of({"function": {"parameters": {}, f"{number}" * 999: 1, "name": "f"}, "cache_control": {}})
        assert json.dumps(tool.as_given()) == '{"function": {"parameters": {}, "name": "f"}}'
    assert len(caplog.messages) == unsupported.MOST_NOTICES and max(map(len, caplog.messages)) < 200


@pytest.mark.parametrize(
    ("route", "ending"),
    [
        ("completions", "length"),
        ("chat/completions", "length"),
        ("responses", "incomplete"),
        ("messages", "max_tokens"),
    ],
)
def test_an_answer_ends_at_the_context(served, route, ending):
    long = json.loads(json.dumps(ROUTES[route]).replace("Q", "Q" * 490))
    reply = post(served, route, **long, max_tokens=10**9, ignore_eos=True).json()
    assert ending in (reply.get("status"), reply.get("stop_reason"), reply.get("choices", [{}])[0].get("finish_reason"))
    usage = reply["usage"]
    assert usage.get("total_tokens", sum(value for name, value in usage.items() if name.endswith("tokens"))) == CONTEXT


def test_a_chat_has_the_fields_that_the_spec_requires(served):
    (choice,) = post(served, "chat/completions", logprobs=True).json()["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_trip_with_custom_tools_and_namespaces(served, monkeypatch, caplog, stream):
    calls = [json.dumps({"name": name, "arguments": {}}) for name in ("find", "fs__find")]
    calls.append(json.dumps({"name": "patch", "arguments": {"input": 'a\n"b"'}}))
    script(monkeypatch, "Then".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls))
    reply = post(served, "responses", tools=TOOLS, max_tokens=300, stream=stream)
    if stream:
        adapter = pydantic.TypeAdapter(ResponseStreamEvent)
        events = [adapter.validate_json(each.partition("data: ")[2]) for each in reply.text.split("\n\n")[:-1]]
        assert [each.input for each in events if each.type == "response.custom_tool_call_input.done"] == ['a\n"b"']
    output = (events[-1].response if stream else Response.model_validate(reply.json())).output
    assert [(each.type, each.namespace, each.name) for each in output[::2]] == [
        ("function_call", None, "find"),
        ("function_call", "fs", "find"),
        ("custom_tool_call", "fs", "patch"),
    ]
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "r"} for each in output[::2]]
    prompts = script(monkeypatch, "")
    post(served, "responses", tools=TOOLS, input=[*ASK, *(each.model_dump() for each in output), *results])
    assert prompts == [
        f"find;fs__find;patch;<user>Q<assistant>Then\nThen{''.join(calls)}{'<tool>Truer' * 3}<assistant>"
    ]
    assert sum("'web_search'" in line for line in caplog.messages) == 1


def test_a_history_that_began_at_openai_goes_on(served, monkeypatch, caplog):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    prompts = script(monkeypatch, "")
    assert post(served, "responses", input=[*ASK, search, refusal, *ASK]).is_success
    assert prompts == ["<user>Q<assistant>No.<user>Q<assistant>"]
    (line,) = caplog.messages
    assert "'web_search_call'" in line


@pytest.mark.parametrize(("effort", "opening"), [("medium", "<think>"), ("none", "")])
def test_an_effort_sets_the_templates_switch(served, monkeypatch, effort, opening):
    prompts = script(monkeypatch, "")
    assert post(served, "responses", reasoning={"effort": effort}).is_success
    assert prompts == [f"<user>Q<assistant>{opening}"]


def test_the_model_is_told_of_namespaces_and_grammars():
    body = ResponsesBody.of({"input": [{"type": "additional_tools", "tools": copy.deepcopy(TOOLS)}]})
    _, find, patch = (tool["function"] for tool in body.tool_set.functions)
    assert (find["description"], patch["description"]) == ("In namespace fs. Files.", "In namespace fs.")
    assert 'start: "a"' in patch["parameters"]["properties"]["input"]["description"]


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'yes\n|"no"'), ("lark", 'start: "yes" LF | /"no"/\n%import common.LF')]
)
def test_a_random_model_is_forced_to_call_a_custom_tool(served, syntax, definition):
    tool = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    asked = {"tools": [FIND, tool], "tool_choice": {"type": "custom", "name": "patch"}, "max_tokens": 200}
    (item,) = post(served, "responses", **asked).json()["output"]
    assert item["type"] == "custom_tool_call" and item["input"] in ("yes\n", '"no"')


SIGNS = {"responses": "event: response.in_progress", "messages": "event: ping"}


@every_route
def test_a_stream_stays_alive_during_a_prefill(served, monkeypatch, route):
    monkeypatch.setattr(server, "QUIET_SECONDS", 0.01)
    heard, run, signs = threading.Event(), served.engine.runner.run, 0
    monkeypatch.setattr(served.engine.runner, "run", lambda batch: (heard.wait(5), run(batch))[1])
    with served.http.stream("POST", f"/v1/{route}", json=ROUTES[route] | {"max_tokens": 1, "stream": True}) as reply:
        for line in reply.iter_lines():
            if (signs := signs + (line == SIGNS.get(route, ": keep-alive"))) == 3:
                heard.set()
    assert heard.is_set()


@pytest.mark.parametrize("route", SIGNS)
def test_a_stream_stays_alive_while_steps_add_only_to_a_call(served, monkeypatch, route):
    monkeypatch.setattr(server, "QUIET_SECONDS", 0.03)
    run, pause = served.engine.runner.run, threading.Event()
    monkeypatch.setattr(served.engine.runner, "run", lambda batch: (pause.wait(0.003), run(batch))[1])
    script(monkeypatch, '<tool_call>\n{"name": "find", "arguments": {"a": "' + "a" * 10)
    tools = [{"name": "find", "input_schema": {}}] if route == "messages" else [FIND]
    assert post(served, route, tools=tools, max_tokens=60, stream=True).text.count(SIGNS[route]) > 3
