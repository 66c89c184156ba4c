"""Bad calls and bad starts."""

import json
import resource
import sys

import anthropic
import openai
import pytest

from mixpass.cli import main
from mixpass.cli.arguments import compile_options, parse
from mixpass.cli.serve import listen
from tests.serving.support import CONTEXT, serving, tokenizer

TOOL = {"type": "function", "function": {"name": "f"}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def typed(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def refusal(response, status=400):
    error = response.json()["error"]
    assert response.status_code == status and error.keys() == {"message", "type", "param", "code"}
    return error


COMPLETIONS = [
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [1, "a"]}, "prompt", "token ids"),
    ({"prompt": [True]}, "prompt", "token ids"),
    ({"prompt": [[1], [10**30]], "echo": True}, "prompt[1]", "vocabulary"),
    ({"prompt": "a\ud800"}, "prompt", "surrogate"),
    ({"prompt": "a" * CONTEXT}, "prompt", "maximum context length is 512"),
    ({"prompt": "a" * 90_000}, "prompt", "over twice that"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"min_tokens": 17}, "min_tokens", "16"),
    ({"temperature": float("nan")}, "temperature", "finite"),
    ({"top_p": 1.5}, "top_p", "less than"),
    ({"n": 9}, "n", "queue takes 8"),
    ({"stop": ["a", ""]}, "stop[1]", "at least 1"),
    ({"logit_bias": {"260": 1}}, "logit_bias", "vocabulary"),
    ({"logit_bias": {"a": 1}}, "logit_bias.a", "integer"),
    ({"stop_token_ids": [-1]}, "stop_token_ids", "vocabulary"),
    ({"best_of": 2}, "best_of", "support"),
    ({"suffix": "b"}, "suffix", "support"),
    ({"guided_regex": "a+"}, "guided_regex", "support"),
    ({"prompt_logprobs": 0}, "prompt_logprobs", "support"),
    ({"cache_salt": ""}, "cache_salt", "at least 1"),
    ({"logprobs_mode": "raw_logits"}, "logprobs_mode", "'processed'"),
    ({"n": 2, "seed": int("9" * 4300)}, "seed", "over the limit of 1,024"),
    ({"stream_options": 3}, "stream_options", "object"),
]
CHATS = [
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "critic", "content": "a"}]}, "messages[0].role", "'user'"),
    (user(None), "messages[0].content", "required"),
    (user("\udc00"), "messages[0].content", "surrogate"),
    (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content", "images"),
    (user("bad"), "messages", "not that"),
    (user("a" * CONTEXT), "messages", "maximum context length is 512"),
    ({"max_output_tokens": 5}, "max_output_tokens", "support"),
    ({"audio": {"voice": "alloy"}}, "audio", "support"),
    ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call", "support"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "support"),
    ({"max_completion_tokens": 2, "max_tokens": 3}, "max_tokens", "differs"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"tools": [TOOL]}, "tools", "support"),
    ({"tool_choice": "required"}, "tool_choice", "needs tools"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "not among"),
    (
        {"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}], "tool_choice": "required"},
        "tools",
        "must describe an object",
    ),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
    ({"tools": [TOOL] * 1025}, "tools", "at most 1024"),
    ({"messages": [{}] * 20_000}, "messages[0].role", "required"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "need each other"),
    (typed({"type": "colour"}), "response_format", "Invalid type"),
    (typed({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    ({"chat_template_kwargs": {"opening": "\udc00"}}, "messages", "surrogate"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "no such setting"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template", "no such setting"),
    ({"chat_template_kwargs": {"assistant": "x"}}, "chat_template_kwargs.assistant", "no such setting"),
]
RESPONSES = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
    ({"metadata": {"a": float("nan")}}, "metadata", "not JSON"),
    ({"background": True}, "background", "support"),
    ({"input": "a" * CONTEXT}, "input", "This model's maximum context length is 512"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content", "images"),
    ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
    ({"return_token_ids": True}, "return_token_ids", "support"),
    ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
    ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
    ({"tools": [{"type": "web_search"}, {"type": "custom"}]}, "tools[1].name", "required"),
    ({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}]}, "tools[0].tools[0].type", "function"),
    ({"tools": [{"type": "custom", "name": "f"}, {"type": "function", "name": "f"}]}, "tools", "two tools"),
    ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format", "Invalid type"),
    ({"reasoning": {"effort": "low"}}, "reasoning.effort", "no such setting"),
]


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [("completions", {"prompt": "a"} | body, *rest) for body, *rest in COMPLETIONS]
    + [("chat/completions", user("a") | body, *rest) for body, *rest in CHATS]
    + [("responses", {"input": "a"} | body, *rest) for body, *rest in RESPONSES],
)
def test_a_bad_field_is_named(served, route, body, param, words):
    error = refusal(served.http.post(f"/v1/{route}", content=json.dumps(body | {"stream": True})))
    assert error["param"] == param and error["message"].startswith(param) and words in error["message"]


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"\xff\xff\xff", b"[" * 50_000, b'{"\\ud800": 1}'], ids=range(6))
def test_a_body_that_is_no_object(served, raw):
    assert refusal(served.http.post("/v1/completions", content=raw))["type"] == "invalid_request_error"


def test_a_body_from_a_file_with_a_bom(served):
    assert served.http.post("/v1/completions", content='{\r\n"prompt": "é"}\r\n'.encode("utf-8-sig")).is_success


def test_an_unforeseen_fault_costs_the_clients_next_call_nothing(served, monkeypatch):
    monkeypatch.setattr("mixpass.chat.inputs.InputProcessor.detokenize", None)
    response = served.http.post("/detokenize", json={"tokens": []})
    assert (response.status_code, response.headers.get("Connection")) == (500, "close")


def test_unknown_names(served):
    with pytest.raises(openai.NotFoundError, match="org/tiny") as caught:
        served.complete(prompt="a", model="gpt-4")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    refusal(served.http.get("/v1/models/other"), 404)
    assert "/v1/embeddings" in refusal(served.http.post("/v1/embeddings"), 404)["message"]
    refusal(served.http.get("/v1/completions"), 405)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit(served, chunked):
    def post(size):
        raw = b'{"prompt": "a", "max_tokens": 1}'.ljust(size)
        return served.http.post("/v1/completions", content=iter([raw[:60_000], raw[60_000:]]) if chunked else raw)

    assert "100000 bytes" in refusal(post(100_001), 413)["message"]
    assert post(100_000).is_success


def test_a_model_without_a_chat_template(served, monkeypatch):
    monkeypatch.setattr(tokenizer(), "chat_template", None)
    assert "--chat-template" in refusal(served.http.post("/v1/chat/completions", json=user("a")))["message"]


def test_a_key_and_a_cache_smaller_than_the_context():
    with serving("sesame", max_cache_tokens=32) as served:
        for header in (b"x", b"Bearer", b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer s\xe9same"):
            for method, route in [("GET", "models"), ("POST", "completions"), ("POST", "chat/completions")]:
                response = served.http.request(method, f"/v1/{route}", headers={"Authorization": header})
                assert refusal(response, 401)["code"] == "invalid_api_key"
        refusal(served.http.get("/v1/models"), 401)
        refusal(served.http.post("/tokenize", json={"prompt": "a"}), 401)
        assert served.http.get("/health").is_success and served.count("error_responses_total 401") == 20
        asked = {"model": "org/tiny"} | user("a")
        assert served.anthropic.messages.count_tokens(**asked).input_tokens == 18
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            served.anthropic.with_options(api_key="sesam").messages.count_tokens(**asked)

        assert served.chat(**user("a"), extra_body={"ignore_eos": True}).usage.total_tokens == 32
        with pytest.raises(openai.BadRequestError, match="--max-cache-tokens") as caught:
            served.complete(prompt="a" * 40)
        assert caught.value.code == "context_length_exceeded"


def test_a_bad_start_is_refused_before_the_model_loads(monkeypatch, capsys):
    def message(*flags):
        assert main(["serve", "no/such/folder", "--port", "0", *flags]) == 2
        return capsys.readouterr().err

    with listen("127.0.0.1", 0) as taken:
        assert "already in use" in message("--port", str(taken.getsockname()[1]))
    assert "kimi_k2" in message("--tool-call-parser", "kimi")
    assert "none.jinja" in message("--chat-template", "none.jinja")
    monkeypatch.setenv("MIXPASS_API_KEY", "")
    assert "key is empty" in message()
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "the ranks cannot meet" in message()
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'needs uvicorn: run pip install "mixpass[serve]"' in message()


@pytest.mark.parametrize(("template", "words"), [("a\n{% for %}", "chat template, line 2"), ("\n", "is empty")])
def test_a_bad_template_is_refused_before_the_model_loads(tmp_path, capsys, template, words):
    tokenizer().save_pretrained(tmp_path)
    (path := tmp_path / "mine.jinja").write_text(template)
    assert main(["serve", str(tmp_path), "--port", "0", "--chat-template", str(path)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("hard", "allowed"), [(2**20, 8192), (2000, 2000)])
def test_a_full_queue_fits_the_limit_of_open_files(monkeypatch, capsys, tmp_path, hard, allowed):
    limits = {}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, hard))
    monkeypatch.setattr(resource, "setrlimit", limits.__setitem__)
    main(["serve", str(tmp_path), "--port", "0"])
    assert limits == {resource.RLIMIT_NOFILE: (allowed, hard)}
    assert ("ulimit" in capsys.readouterr().err) == (hard < 4096)


def test_flags():
    arguments = parse(["serve", "M", "--enable_prefill_decode_mixed", "--batch_max_tokens", "99"])
    assert arguments.host == "127.0.0.1" and not (arguments.reasoning_parser or arguments.allowed_origins)
    origins = ["--allowed-origins", "http://a.test/,http://[::1]:80", "--allowed-origins", '["https://b.test", "*"]']
    given = parse(["serve", "M", *origins, "--reasoning-parser"])
    assert (
        given.allowed_origins == ["http://a.test", "http://[::1]:80", "https://b.test", "*"] and given.reasoning_parser
    )
    assert compile_options(arguments) == {
        "enable_prefill_decode_mixed": True,
        "batch_max_tokens": 99,
        "max_step_seconds": 1,
    }
    assert compile_options(parse(["serve", "M", "--max-step-seconds", "none"])) == {"max_step_seconds": None}
