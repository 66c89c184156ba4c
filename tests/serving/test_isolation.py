"""Whatever one call holds or does, it fails alone."""

import copy
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from mixpass.chat import inputs
from mixpass.chat.choice import Choice
from mixpass.chat.params import FieldError
from mixpass.serving import connection, protocol
from mixpass.serving.messages import MessagesBody
from mixpass.serving.protocol import ChatBody, CompletionBody
from mixpass.serving.responses import ResponsesBody
from tests.serving.support import TOOLS_TEMPLATE, expected, serving, text_of, tokenizer, wait_until

SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/A"}},
    "required": ["a"],
    "$defs": {"A": {"enum": [1]}},
}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": "{}"}
COMMON = {
    "max_tokens": 2,
    "seed": 1,
    "stop": ["<end>"],
    "logit_bias": {"3": 1},
    "stream_options": {"include_usage": True},
}
BODIES = [
    ("/v1/completions", CompletionBody, COMMON | {"prompt": [[1, 2], "a"], "n": 2, "echo": True, "logprobs": 2}),
    (
        "/v1/chat/completions",
        ChatBody,
        COMMON
        | {
            "tools": [{"type": "function", "function": FUNCTION}],
            "tool_choice": "auto",
            "chat_template_kwargs": {"thinking": False},
        }
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
        | {"messages": [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "a"}]},
    ),
    (
        "/v1/responses",
        ResponsesBody,
        {"max_output_tokens": 2, "text": {"format": {"type": "text"}}}
        | {
            "tools": [
                {"type": "function"} | FUNCTION,
                {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]},
            ]
        }
        | {
            "input": [
                {"type": "function_call"} | CALL,
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            ]
        }
        | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}},
    ),
    (
        "/v1/messages",
        MessagesBody,
        {"max_tokens": 2, "system": [{"type": "text", "text": "a"}], "metadata": {"user_id": "a"}}
        | {
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "adaptive"},
        }
        | {
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
            ]
        },
    ),
    ("/tokenize", protocol.TokenizeBody, {"prompt": "a", "return_token_strs": True}),
    ("/detokenize", protocol.DetokenizeBody, {"tokens": [1, 2]}),
]
ODD_VALUES = [None, True, -1, 0, 1, 3, 0.5, 1e300, 10**30, int("9" * 4300), float("nan"), "", "a", "\ud800", "required"]
ODD_VALUES += [[], [1], [1.5], [None], ["a"], [[]], [{}], {}, {"a": 1}, {"1": None}, {"type": []}, {"\ud800": {}}]
ROUNDS = 50


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_any_body_is_answered_or_refused_beside_a_neighbour(served, monkeypatch):
    def neighbour():
        while not statuses or statuses[-1]:
            assert served.complete(prompt="ok", max_tokens=30).choices[0].text == answer

    monkeypatch.setattr(tokenizer(), "chat_template", TOOLS_TEMPLATE)
    draw, statuses, answer = random.Random(0), [], text_of(expected("ok", 30))
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(neighbour)
        try:
            for route, kind, good in BODIES * ROUNDS:
                body = json.loads(json.dumps(good))
                holder, key = draw.choice([*places(body), *((body, name) for name in kind.model_fields)])
                holder[key] = copy.deepcopy(draw.choice(ODD_VALUES))
                body |= {name: 2 for name in ("max_tokens", "max_output_tokens") if name in good and not body[name]}
                response = served.http.post(route, content=json.dumps(body))
                statuses.append(response.status_code)
                assert response.status_code in (200, 400, 404), (route, key, holder[key])
                assert ('"error":{' in response.text) == (response.status_code != 200), response.text
        finally:
            statuses.append(None)
        beside.result()
    assert min(statuses.count(200), statuses.count(400)) > ROUNDS // 2


@pytest.mark.parametrize(
    ("value", "words"),
    [([[]] * 2**18, "lists and objects"), ([""] * 2**19, "strings"), ([0] * (2**21 + 1), "values")],
    ids=["lists", "strings", "values"],
)
def test_a_body_of_too_many_values_is_refused_unparsed(monkeypatch, value, words):
    text = json.dumps(value)
    assert CompletionBody.parse(json.dumps({"prompt": text + "\\"}).encode()).prompt == [text + "\\"]
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(FieldError, match=f"number of {words} in the body is over the limit"):
        CompletionBody.parse(f'{{"user": "\\\\", "prompt": {text}}}'.encode())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1] * 400, "n": 128, "echo": True, "logprobs": 100}, "logprobs"),
        ({"prompt": [[1] * 400] * 200, "n": 128}, "prompt"),
        ({"prompt": ["a"] * 32, "n": 128, "logit_bias": dict.fromkeys(range(200), 1)}, "logit_bias"),
        ({"prompt": "a", "n": 128, "stop_token_ids": [1] * 5000}, "stop_token_ids"),
        (
            {
                "prompt": "a",
                "n": 128,
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 10**5}}},
            },
            "response_format",
        ),
    ],
)
def test_products_are_checked_before_any_request_is_made(served, monkeypatch, fields, param):
    monkeypatch.setattr(served.engine, "make_request", None)
    with pytest.raises(FieldError, match=f"^{param}: .* over the limit"):
        inputs.InputProcessor(served.engine, tokenizer()).completion(CompletionBody.of(fields))


def test_a_chat_without_a_limit_ends_where_its_logprobs_must(served, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_REPORTED_LOGPROBS", 30)
    reply = served.chat(messages=[{"role": "user", "content": "a"}], logprobs=True, top_logprobs=2, n=2)
    assert [len(choice.logprobs.content) for choice in reply.choices] == [5, 5]


def test_an_answer_that_cannot_be_read_ends_only_its_own_call(served, monkeypatch):
    read = Choice._read
    monkeypatch.setattr(Choice, "_read", lambda choice: 1 / 0 if choice.params.user else read(choice))
    stream = served.complete(prompt="ok", max_tokens=60, stream=True)
    assert served.http.post("/v1/completions", json={"prompt": "a", "user": "unlucky"}).status_code == 500
    assert "".join(chunk.choices[0].text for chunk in stream) == text_of(expected("ok", 60))


def test_stalled_clients_hold_their_places_until_they_are_dropped(monkeypatch):
    def start(data):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(served.address)
        client.sendall(data)
        return client

    body = json.dumps({"prompt": "a" * 300, "n": 8, "echo": True, "logprobs": 100, "max_tokens": 1, "stream": True})
    whole = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    monkeypatch.setattr(connection, "CHECKS", 10**6)
    monkeypatch.setattr(connection, "STALL_SECONDS", 10**5)
    with serving(batch_max_tokens=512) as served:
        unread, half_body, half_head = start(whole), start(whole[:-9]), start(whole[:9])
        wait_until(
            lambda: served.count("finished_requests_total length") + served.count("finished_requests_total stop") == 8
        )
        assert served.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
        monkeypatch.setattr(connection, "STALL_SECONDS", 0.4)
        monkeypatch.setattr(connection, "CHECKS", 4)
        wait_until(lambda: served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success)
        assert half_body.recv(1) == half_head.recv(1) == b""
        with unread, half_body, half_head:
            late = start(whole[:-9])
    late.close()  # The server has stopped in spite of it.
