"""What the official client gets, against the unmodified model."""

from collections import Counter, defaultdict

import pytest
import torch

from tests.serving.support import CONTEXT, END, ORIGIN, expected, ids_of, model, script, text_of, tokenizer

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
HELLO = [{"role": "user", "content": "héllo"}]
HELLO_PROMPT = "<user>héllo<assistant>"


def texts(reply):
    return [choice.text for choice in reply.choices]


def true_logprobs(ids):
    with torch.no_grad():
        return model()(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("form", [str, ids_of])
def test_prompts_in_every_form(served, form):
    prompts = ["one", "the second, 第二"]
    answers = [text_of(expected(prompt, 16)) for prompt in prompts]
    assert texts(served.complete(prompt=form(prompts[0]))) == answers[:1]
    reply = served.complete(prompt=[form(prompt) for prompt in prompts], n=2)
    assert texts(reply) == [answers[0], answers[0], answers[1], answers[1]]
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [(at, "length") for at in range(4)]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (21, 64, 85)


def test_streams_add_up_to_whole_answers(served):
    asked = {"prompt": ["a", "bc"], "n": 2, "seed": 3, "temperature": 1, "max_tokens": 40, "echo": True, "logprobs": 1}
    whole, (*chunks, last) = served.complete(**asked), served.complete(**asked, **USAGE)
    pieces = defaultdict(list)
    for chunk in chunks:
        assert chunk.usage is None and chunk.id == last.id
        pieces[chunk.choices[0].index] += chunk.choices
    for choice in whole.choices:
        own = pieces[choice.index]
        assert len(own) > 1 and "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [each for piece in own for each in getattr(piece.logprobs, name)] == getattr(choice.logprobs, name)
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize(("at_the_end", "counts"), [(True, [1, 2, 2]), (False, [1, 2])])
def test_events_on_the_wire(served, at_the_end, counts):
    options = {"include_usage": at_the_end, "continuous_usage_stats": True}
    body = {"prompt": "a", "max_tokens": 2, "temperature": 0, "stream": True, "stream_options": options}
    response = served.http.post("/v1/completions", json=body)
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream") and response.text.isascii()
    assert (done, rest) == ("data: [DONE]", "")
    assert all(f'"completion_tokens":{count}' in event for count, event in zip(counts, events, strict=True))


def test_seeds(served):
    def draw(**asked):
        return texts(served.complete(prompt="a", temperature=1, **asked))

    assert draw(seed=5, n=3) == draw(seed=5, n=3) and len({*draw(seed=5, n=3), *draw(seed=-9), *draw(), *draw()}) == 6


def test_defaults_are_the_models_then_openais(served, monkeypatch):
    asked = {"prompt": "a", "temperature": None, "seed": 1, "max_tokens": 30}
    plain = texts(served.complete(**asked))
    assert plain == texts(served.complete(**asked | {"temperature": 1}, top_p=1, extra_body={"top_k": -1}))
    assert plain != texts(served.complete(**asked, extra_body={"top_k": 50}))
    greedy = [text_of(expected("a", 30))]
    monkeypatch.setattr(model().generation_config, "top_k", 1)
    assert texts(served.complete(**asked)) == greedy
    assert texts(served.complete(**asked, extra_body={"top_k": 0})) == plain


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_filters(served, narrow):
    assert texts(served.complete(prompt="a", temperature=1.5, extra_body=narrow)) == [text_of(expected("a", 16))]


def test_penalties_and_bias(served):
    bias = dict.fromkeys([0, *ids_of("ab")], 5.0)

    def by_the_book(ids, scores):
        for token, count in Counter(ids[0, 3:].tolist()).items():
            scores[0, token] -= 0.3 * count + 1.1
        return scores

    settings = {"sequence_bias": {(token,): value for token, value in bias.items()}, "repetition_penalty": 1.1}
    asked = {"logit_bias": bias, "frequency_penalty": 0.3, "presence_penalty": 1.1, "max_tokens": 30}
    reply = served.complete(prompt="aab", **asked, extra_body={"repetition_penalty": 1.1})
    assert texts(reply) == [text_of(expected("aab", 30, by_the_book, **settings))]


def test_end_tokens(served):
    def outcome(bias=100, **extras):
        reply = served.complete(prompt="a", max_tokens=5, logit_bias={END: bias}, extra_body=extras)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    free = expected("a", 5)
    assert outcome() == ("", "stop", 1)
    assert outcome(min_tokens=3) == (text_of(free[:3]), "stop", 4)
    assert outcome(ignore_eos=True) == ("", "length", 5)
    assert outcome(ignore_eos=True, skip_special_tokens=False) == ("<end>" * 5, "length", 5)
    assert outcome(0, stop_token_ids=[free[2]]) == (text_of(free[:2]), "stop", 3)


def test_stop_strings_end_a_sequence_at_once(served, monkeypatch):
    letters = dict.fromkeys(ids_of("abcdefgh"), 50)
    asked = {"prompt": "a", "max_tokens": 30, "logit_bias": letters, "temperature": 1, "seed": 0}
    (free,) = texts(served.complete(**asked))
    cut = free.index(stop := free[10:13])
    decoded = served.count("decode_tokens_total")
    reply = served.complete(**asked, stop=stop)
    assert (texts(reply), reply.choices[0].finish_reason) == ([free[:cut]], "stop")
    assert reply.usage.completion_tokens == cut + 3 == served.count("decode_tokens_total") - decoded + 1
    assert "".join(texts(chunk)[0] for chunk in served.complete(**asked, stop=["x", stop], stream=True)) == free[:cut]
    assert texts(served.complete(**asked, stop=free[-2:] + "x")) == [free]
    assert texts(served.complete(**asked, stop=stop, extra_body={"min_tokens": 30})) == [free]
    assert texts(served.complete(**asked, stop=stop, extra_body={"min_tokens": cut + 2})) == [free[:cut]]
    monkeypatch.setattr(model().generation_config, "stop_strings", stop)
    assert texts(served.complete(**asked)) == texts(served.complete(**asked, stop="x")) == [free[:cut]]


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("<end>", "a", 2), ("b<end>c", "a", 5), ("<end>x", "abc", 6), ("end", "abc", 6), ("ab", "", 3)],
)
def test_a_stop_string_may_hold_a_special_token(served, monkeypatch, stop, text, tokens):
    script(monkeypatch, "a<end>b<end>c")
    asked = {"prompt": "q", "max_tokens": 6, "stop": stop, "extra_body": {"ignore_eos": True}}
    reply = served.complete(**asked)
    assert (texts(reply), reply.usage.completion_tokens) == ([text], tokens)
    assert "".join(texts(chunk)[0] for chunk in served.complete(**asked, stream=True)) == text


def test_cached_tokens(served):
    usages = [served.complete(prompt="nobody else asks this", n=2, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 20]


def test_tokenize(served):
    def post(route, **body):
        return served.http.post(route, json=body).json()

    long = post("/tokenize", prompt="é" * CONTEXT)
    assert (long["tokens"], long["count"], long["max_model_len"]) == (ids_of("é" * CONTEXT), 2 * CONTEXT, CONTEXT)
    assert post("/tokenize", messages=HELLO)["tokens"] == ids_of(HELLO_PROMPT)
    assert post("/tokenize", prompt="a<end>", return_token_strs=True)["token_strs"] == ["a", "<end>"]
    assert post("/detokenize", tokens=ids_of("é<end>")) == {"prompt": "é<end>"}
    assert post("/tokenize")["error"]["param"] == "prompt"


@pytest.mark.parametrize("origin", [ORIGIN, "http://localhost:3001"])
def test_only_named_origins_may_call(served, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    before = served.http.options("/v1/completions", headers={"Origin": origin} | asking)
    refused = served.http.post("/v1/completions", headers={"Origin": origin})
    for response in (before, refused):
        assert response.headers.get("Access-Control-Allow-Origin") == (ORIGIN if origin == ORIGIN else None)


def test_values_that_ask_for_nothing(served):
    (choice,) = served.complete(prompt="a", stop="", logprobs=False, best_of=1, suffix="").choices
    assert (choice.text, choice.logprobs) == (text_of(expected("a", 16)), None)
    assert served.client.responses.create(model="org/tiny", input="a", max_output_tokens=1, top_logprobs=0).output


@pytest.mark.parametrize(("form", "new"), [(ids_of, 1), (str, 0)])
def test_echo_scores_the_prompt(served, form, new):
    """As lm-eval asks for likelihoods."""
    prompt = "a long enough prompt, é, to be cut into chunks<end>!"
    ids = ids_of(prompt) + expected(prompt, 1)[:new]
    reply = served.complete(prompt=[form(prompt)], echo=True, logprobs=2, max_tokens=new)
    choice, truth = reply.choices[0], true_logprobs(ids)[:-1]
    scored = choice.logprobs
    assert choice.text == prompt + text_of(ids[len(ids) - new :]) and reply.usage.completion_tokens == new
    assert scored.token_logprobs[0] is None and scored.top_logprobs[0] is None
    assert scored.token_logprobs[1:] == pytest.approx(truth[range(len(truth)), ids[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scored.top_logprobs[1:]] == pytest.approx(truth.amax(1).tolist(), abs=1e-4)
    assert all(token in top for token, top in zip(scored.tokens[1:], scored.top_logprobs[1:], strict=True))
    assert scored.tokens[21:25] == [" ", "bytes:\\xc3", "bytes:\\xa9", ","]
    assert scored.text_offset[21:25] == [21, 22, 22, 23]


def test_minus_infinity_stays_json(served, monkeypatch):
    run = served.engine.runner.run

    def without_a(batch):
        logits, count = run(batch)
        return logits.index_fill(1, torch.tensor(ids_of("a")), -torch.inf), count

    monkeypatch.setattr(served.engine.runner, "run", without_a)
    reply = served.complete(prompt="aa", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.token_logprobs == [None, -9999]


def test_chat(served):
    tokens = expected(HELLO_PROMPT, 12)
    asked = {"messages": HELLO, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    reply = served.chat(**asked)
    (choice,), truth = reply.choices, true_logprobs(ids_of(HELLO_PROMPT) + tokens)[-13:-1].topk(3).values
    assert (reply.object, choice.message.role, choice.message.content) == (
        "chat.completion",
        "assistant",
        text_of(tokens),
    )
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == text_of(tokens)
    torch.testing.assert_close(torch.tensor([[top.logprob for top in each.top_logprobs] for each in entries]), truth)
    assert [entry.logprob for entry in entries] == [entry.top_logprobs[0].logprob for entry in entries]

    with served.client.chat.completions.stream(model="org/tiny", temperature=0, **asked) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", text_of(tokens))
    assert [entry.bytes for entry in streamed.logprobs.content] == [entry.bytes for entry in entries]


@pytest.mark.parametrize(
    ("messages", "extras", "prompt"),
    [
        ([{"role": "developer", "content": "x"}, *HELLO], {}, "<system>x" + HELLO_PROMPT),
        ([{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}], {}, "<user>a\nb<assistant>"),
        (
            [{"role": "assistant", "reasoning": "r"}, {"role": "assistant", "content": None}, *HELLO],
            {"store": True, "verbosity": "low", "service_tier": "flex", "prompt_cache_retention": "24h"}
            | {"stream_options": {"include_obfuscation": True}},
            "<assistant><assistant>" + HELLO_PROMPT,
        ),
        (HELLO, {"chat_template_kwargs": {"opening": "So"}}, HELLO_PROMPT + "So"),
        (
            [*HELLO, {"role": "assistant", "content": "Well", "tool_calls": [], "refusal": None, "annotations": []}],
            {"continue_final_message": True},
            HELLO_PROMPT + "Well",
        ),
        (
            HELLO,
            dict.fromkeys(["n", "stop", "stream", "stream_options", "logprobs", "logit_bias", "tools", "audio"])
            | {"user": "me", "store": False, "tool_choice": "none", "response_format": {"type": "text"}},
            HELLO_PROMPT,
        ),
    ],
)
def test_messages_as_clients_send_them(served, messages, extras, prompt):
    reply = served.chat(messages=messages, max_tokens=8, extra_body=extras)
    assert reply.choices[0].message.content == text_of(expected(prompt, 8))
    assert reply.usage.prompt_tokens == len(ids_of(prompt))


@pytest.mark.parametrize(
    ("template", "prompt"),
    [("You help a developer. ", "You help a developer. system"), ("{% if 'developer' %}{% endif %}", "developer")],
)
def test_a_template_knows_a_role_by_its_code_not_its_prose(served, monkeypatch, template, prompt):
    monkeypatch.setattr(tokenizer(), "chat_template", template + "{{ messages[0].role }}")
    assert served.chat(messages=[{"role": "developer", "content": "x"}], max_tokens=1).usage.prompt_tokens == len(
        prompt
    )


def test_a_chat_without_a_limit_fills_the_context(served):
    reply = served.chat(messages=[{"role": "user", "content": "x" * 470}], extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_models(served):
    (card,) = served.client.models.list()
    assert (card.id, card.max_model_len) == ("org/tiny", CONTEXT) and served.client.models.retrieve("org/tiny") == card


def test_metrics(served):
    gains = {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 8, "prompt_tokens_total": 11}
    gains |= {"request_duration_seconds_count": 3, "finished_requests_total length": 3, "completion_tokens_total": 10}
    before = {name: served.count(name) for name in gains}
    served.complete(prompt="one", n=2, max_tokens=5)
    served.complete(prompt="score", echo=True, max_tokens=0)
    assert {name: served.count(name) - before[name] for name in gains} == gains
    assert (served.count("used_pages"), served.count("total_pages")) == (0, 1024)
