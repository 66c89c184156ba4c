"""What an operator sees, and who is kept out or apart."""

import itertools
import logging
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from mixpass.chat.inputs import InputProcessor
from mixpass.cli import main, serve
from mixpass.cli.serve import listen
from mixpass.serving import connection
from mixpass.serving.http_server import HttpServer
from mixpass.serving.messages import MessagesBody
from tests import oracle
from tests.serving.support import ORIGIN, model, tokenizer, wait_until

PROMPT = "a prompt that only this test sends"
ASK = [{"role": "user", "content": PROMPT}]


async def count_bytes(scope, receive, send):
    await Response(str(len(await Request(scope, receive).body())))(scope, receive, send)


@pytest.mark.parametrize("loads", [True, False])
def test_calls_wait_while_the_model_loads(monkeypatch, loads):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.2)
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool, HttpServer(listener) as front:
        address = listener.getsockname()
        url = "http://{}:{}".format(*address)
        size = 2**20 if loads else 1  # more than the server reads before a route asks for it
        early = pool.submit(httpx.post, f"{url}/v1/completions", content=b" " * size, timeout=60)
        health = httpx.get(f"{url}/health")
        assert (health.status_code, health.json()["error"]["message"]) == (503, "the model is loading")
        with socket.create_connection(address, 60) as polite:  # as curl sends a large body
            polite.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n")
            time.sleep(0.4)
            monkeypatch.undo()
            assert not early.done()
            front.open(count_bytes) if loads else front.close()
            assert polite.recv(12) == (b"HTTP/1.1 100" if loads else b"HTTP/1.1 503")
        assert early.result().text == str(size) if loads else "before its model had loaded" in early.result().text


def test_the_command_reports_its_loading(monkeypatch, capsys, tmp_path):
    def start_engine(arguments, options, tokenizer, **chat):
        address = re.search(r"Listening at (\S+);", capsys.readouterr().err)[1]
        seen.extend([address, httpx.get(f"{address}/health").status_code, options["max_step_seconds"]])
        return InputProcessor(oracle.exact(model(), page_size=4, max_cache_tokens=64).engine, tokenizer)

    seen = []
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("mixpass.cli.loading.start_engine", start_engine)
    monkeypatch.setattr(serve, "_on_first_signal", lambda drain: drain())
    monkeypatch.setattr(serve, "gc", Mock())
    assert main(["serve", str(tmp_path), "--port", "0", "--served-model-name", "demo"]) == 0
    out, log = capsys.readouterr()
    assert seen[1:] == [503, 1] and out == f"Serving demo at {seen[0]}/v1\n"
    assert re.search(r"cache holds 64 tokens in 16 pages.*\n.*trial request\n.*Ready after", log)


def test_the_log_has_each_call_and_each_refusal(served, caplog):
    caplog.set_level(logging.INFO, "mixpass")
    served.http.get("/health")
    served.complete(prompt="secret", max_tokens=3, n=2, extra_body={"ignore_eos": True})
    wait_until(lambda: caplog.messages)
    served.http.post("/v1/completions", json={"prompt": "a", "logit_bias": {"\n\x1b": 1}})
    wait_until(lambda: len(caplog.messages) == 2)
    answered, refused = (re.sub(r" \d+\.\d+ ", " T ", line) for line in caplog.messages)
    assert answered == (
        "127.0.0.1 POST /v1/completions 200 in T s: 6 prompt tokens (0 cached), 6 new, queued T s, first token at T s, "
        "T tokens/s, 2 length"
    )
    assert refused.startswith(r"127.0.0.1 POST /v1/completions 400 in T s: logit_bias.\n\x1b: Input should be")


def test_the_time_in_the_queue_is_measured(served, monkeypatch):
    run, name = served.engine.runner.run, "request_queue_time_seconds"
    monkeypatch.setattr(served.engine.runner, "run", lambda batch: (time.sleep(0.05), run(batch))[1])
    count, total = served.count(f"{name}_count"), served.count(f"{name}_sum")
    served.complete(prompt="a", n=5, max_tokens=2, extra_body={"ignore_eos": True})  # Four run at a time.
    assert served.count(f"{name}_count") == count + 5 and served.count(f"{name}_sum") >= total + 0.1


@pytest.mark.parametrize("origin", ["https://page.test", "null", ORIGIN + "0", "http://rebound.test"])
def test_a_web_page_runs_nothing(served, origin):
    headers, steps = (
        {"Origin": origin, "Host": "rebound.test", "Content-Type": "text/plain"},
        served.count("steps_total"),
    )
    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"):
        response = served.http.post(route, headers=headers, json={"prompt": "a"})
        assert response.status_code == 403 and "--allowed-origins" in response.json()["error"]["message"]
    assert served.http.get("/metrics", headers=headers).status_code == 403 and served.count("steps_total") == steps
    assert served.http.post("/v1/completions", headers={"Origin": ORIGIN}, json={"prompt": "a"}).is_success


@pytest.mark.parametrize("route", ["/v1/models", "/metrics"])
def test_a_page_that_points_its_name_here_reads_nothing(served, caplog, route):
    def status(host):
        return served.http.get(route, headers={"Host": host.format(served.address[1])}).status_code

    own = ["localhost:{}", "[::1]:{}", "192.168.1.2:{}", "host.docker.internal:{}", socket.gethostname() + ":{}"]
    assert {status(host) for host in [*own, "proxy.test", "proxy.test:443"]} == {200} and not caplog.messages
    assert {status(name + ":{}") for name in ("rebound.test", "127.0.0.1.rebound.test", "a_b.test")} == {400}
    wait_until(lambda: sum("is not this machine's" in line for line in caplog.messages) == 3)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("completions", {"prompt": PROMPT}, "cache_salt"),
        ("chat/completions", {"messages": ASK}, "user"),
        ("responses", {"input": ASK}, "safety_identifier"),
        ("messages", {"messages": ASK}, "metadata"),
    ],
)
def test_clients_keep_their_prefixes_apart(served, route, body, field):
    def is_cached(client):
        who = {field: {"user_id": client} if field == "metadata" else client}
        text = served.http.post(f"/v1/{route}", json=body | who | {"max_tokens": 1}).text
        return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', text)[1]) > 0

    assert list(map(is_cached, ["a", "b", "a"])) == [False, False, True]


def test_identifiers_combine_without_collisions():
    def salt(cache_salt, user, safety_identifier, user_id):
        given = {"cache_salt": cache_salt or None, "user": user, "safety_identifier": safety_identifier}
        return MessagesBody.of(given | {"metadata": {"user_id": user_id}, "messages": ASK, "max_tokens": 1}).cache_salt

    values = [None, "", "a", "aa", 'a", "user": "a', salt(None, "a", None, None)]
    calls = list(itertools.product([each for each in values if each != ""], values, values, values))
    assert len(set(itertools.starmap(salt, calls))) == len(calls) and salt(None, None, None, None) is None
