"""Full queues, clients that leave, and steps that fail."""

import asyncio
import gc
import itertools
import json
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from benchmarks import soak
from mixpass.chat import inputs
from tests.serving.support import expected, text_of, wait_until

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


def send(served, **body):
    connection, raw = socket.create_connection(served.address), json.dumps(body).encode()
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(raw), raw))
    return connection


def before_each_step(served, monkeypatch, action):
    run = served.engine.runner.run
    monkeypatch.setattr(served.engine.runner, "run", lambda batch: (action(), run(batch))[1])


def answers_well(served):
    return served.complete(prompt="ok", max_tokens=4).choices[0].text == text_of(expected("ok", 4))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(served, monkeypatch, stream):
    before_each_step(served, monkeypatch, lambda: time.sleep(0.02))
    cancelled = served.count("finished_requests_total cancelled")
    with send(served, **LONG, n=4, stream=stream):
        wait_until(lambda: served.engine.stats.running_requests == 4)
        with send(served, **LONG, n=4, stream=stream):
            wait_until(lambda: served.engine.stats.waiting_requests == 4)
            with pytest.raises(openai.RateLimitError, match="--max-queued-requests") as caught:
                served.complete(prompt="a")
            assert caught.value.response.headers["Retry-After"] == "1"
        wait_until(lambda: served.engine.stats.waiting_requests == 0)
        assert served.engine.stats.running_requests == 4
    wait_until(lambda: not served.engine.busy)
    assert answers_well(served)
    assert served.count("finished_requests_total cancelled") - cancelled == 8 and served.count("used_pages") == 0


@pytest.mark.parametrize("slow", ["step", "intake"])
def test_slow_work_holds_up_no_other_route(served, monkeypatch, slow):
    entered, release = threading.Event(), threading.Event()
    owner, name = (served.engine.runner, "run") if slow == "step" else (inputs.InputProcessor, "_completion_prompt")
    work = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (entered.set(), release.wait(60), work(*given))[2])
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(answers_well, served)
        try:
            assert entered.wait(60)
            assert served.http.get("/health", timeout=20).is_success and served.http.get("/metrics").is_success
            assert served.http.post("/v1/completions", json={}).status_code == 400
        finally:
            release.set()
        assert answer.result()


def test_a_step_that_raises(served, monkeypatch):
    def fail_from_the_third():
        if next(steps) >= 3:
            raise torch.OutOfMemoryError("the device is full")

    steps = itertools.count(1)
    before_each_step(served, monkeypatch, fail_from_the_third)
    stream = served.complete(prompt="a", stream=True)
    assert next(stream).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="the device is full"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="the device is full"):
        served.complete(prompt="a", n=6)
    health = served.http.get("/health")
    assert health.status_code == 503 and "the device is full" in health.text and served.count("failed_steps_total") >= 2
    monkeypatch.undo()
    wait_until(lambda: served.http.get("/health").is_success)  # with no call to prove it
    assert answers_well(served) and served.count("used_pages") == 0


def test_a_step_that_raises_spares_those_that_wait(served, monkeypatch):
    def fail_while_one_waits():
        time.sleep(0.02)
        if served.engine.stats.waiting_requests:
            raise RuntimeError("once")

    before_each_step(served, monkeypatch, fail_while_one_waits)
    with send(served, **LONG, n=4) as running:
        wait_until(lambda: served.engine.stats.running_requests == 4)
        assert answers_well(served) and running.recv(12) == b"HTTP/1.1 500"


def test_a_sequence_that_fails_ends_only_its_own_call(served, monkeypatch):
    monkeypatch.setattr("mixpass.chat.sampling.Penalties.__call__", lambda self, ids, scores: scores * torch.nan)
    stream = served.complete(prompt="ok", max_tokens=60, stream=True)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        served.complete(prompt="a", presence_penalty=1)
    assert "".join(chunk.choices[0].text for chunk in stream) == text_of(expected("ok", 60))
    assert served.http.get("/health").is_success


def test_an_idle_server_lends_the_engine_its_time(served, monkeypatch):
    lent = threading.Event()
    monkeypatch.setattr(served.engine, "use_idle_time", lent.set)
    assert lent.wait(60)


def test_nothing_of_a_call_is_kept(served, monkeypatch):
    made, choice = [], inputs.Choice
    monkeypatch.setattr(inputs, "Choice", lambda *a, **k: (made.append(weakref.ref(new := choice(*a, **k))), new)[1])
    with served.complete(prompt="a", max_tokens=500, stream=True, extra_body={"ignore_eos": True}):
        assert answers_well(served) and len(made) == 2
    wait_until(lambda: gc.collect() >= 0 and not any(alive() for alive in made))


def test_a_short_soak_of_the_command(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!", encoding="utf-8-sig")
    flags = ["--backend", "reference", "--device", "cpu", "--api-key", "none", "--chat-template", str(template)]
    model, tokenizer = soak.tiny_model()
    with soak.serving(model, tokenizer, flags) as (server, url):
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "abc"}], "max_tokens": 1}
        with openai.OpenAI(base_url=url, api_key="none") as client:
            assert client.chat.completions.create(**chat).usage.prompt_tokens == 4
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
        findings = asyncio.run(soak.soak(server, url, soak.make_cases(model, tokenizer, 160)))
    # So short a run is still warming up its allocators. The test above looks for leaks.
    assert all(good for finding, good in findings.items() if not finding.startswith("memory")), findings
