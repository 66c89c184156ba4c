"""Full queues, clients that leave, and steps that fail."""

import gc
import json
import runpy
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch

from mixpass.serving import prompts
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
    owner, name = (served.engine.runner, "run") if slow == "step" else (prompts.Prompts, "_completion_prompt")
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
    def fail():
        raise torch.OutOfMemoryError("the device is full")

    stream = served.complete(prompt="a", max_tokens=500, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    before_each_step(served, monkeypatch, fail)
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
    monkeypatch.setattr("mixpass.serving.sampling.Penalties.__call__", lambda self, ids, scores: scores * torch.nan)
    stream = served.complete(prompt="ok", max_tokens=60, stream=True)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        served.complete(prompt="a", presence_penalty=1)
    assert "".join(chunk.choices[0].text for chunk in stream) == text_of(expected("ok", 60))
    assert served.http.get("/health").is_success


def test_nothing_of_a_call_is_kept(served, monkeypatch):
    made, choice = weakref.WeakSet(), prompts.Choice
    monkeypatch.setattr(prompts, "Choice", lambda *given: (made.add(new := choice(*given)), new)[1])
    with served.complete(prompt="a", max_tokens=500, stream=True, extra_body={"ignore_eos": True}):
        assert answers_well(served) and made
    wait_until(lambda: gc.collect() >= 0 and not made)


def test_a_short_soak_of_the_command(capsys):
    soak = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "soak.py"))
    assert soak["main"](["--requests", "120", "--backend", "reference", "--device", "cpu"]) == 0, (
        capsys.readouterr().out
    )
