"""Structured output, against the unmodified model under masks that the `regex` package works out."""

import functools
import json
import random
from typing import Literal

import pydantic
import pytest
import regex
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mixpass
from mixpass.runtime.grammar import LONGEST_GRAMMAR, Matcher, as_bias, vocabulary_of
from mixpass.runtime.lark import json_rule
from tests import zoo
from tests.runtime.support import drain, expected, generate_on, new_engine, padded, prompt

pytest.importorskip("llguidance")

PATTERN = r"([a-f]{2}[0-9]){3,5}[xy]?"


class Answer(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sizes: list[bool] = pydantic.Field(max_length=3)
    count: int = pydantic.Field(ge=0, le=999)


@functools.cache
def tokenizer(template=None):
    """A token for each ASCII character that JSON needs. The model's vocabulary goes on beyond it."""
    symbols = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    backend = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    made.add_tokens(["<think>", "</think>", "[THINK]", "[/THINK]"])
    assert len(made) < zoo.VOCAB
    return made


END, THINK, THOUGHT = 96, 97, 98


def settings(**more):
    return {"tokenizer": tokenizer(), "eos_token_id": END, "max_new_tokens": 40} | more


def under_the_pattern(ids):
    def allowed(_, sequence):
        text = tokenizer().decode(sequence[len(ids) :])
        going = [each for each in range(END) if regex.fullmatch(PATTERN, text + letters[each], partial=True)]
        return going + [END] * bool(regex.fullmatch(PATTERN, text))

    letters = [tokenizer().decode(each) for each in range(END)]
    return expected(ids, prefix_allowed_tokens_fn=allowed, eos_token_id=END, max_new_tokens=40)


@pytest.fixture(scope="module")
def cases():
    return [(ids, under_the_pattern(ids)) for ids in (prompt(9) * 2, prompt(5), [*range(64, 70), 16] * 3)]


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("word", ["word[max_tokens=12]: /[a-z]+/", 'word[stop="q"]: /[a-z]*/'])
def test_drafts_under_a_grammar_that_llguidance_cannot_roll_back(word):
    engine, ids = new_engine(), tokenizer().encode("name: abcdefghijklmnopqrstuvwxyz. name: ")
    asked = settings(grammar=f'start: "name: " word "."\n{word}', max_new_tokens=24)
    plain, drafting = (engine.submit(ids, prompt_lookup_num_tokens=drafts, **asked) for drafts in (None, 8))
    drain(engine)
    assert (drafting.tokens, drafting.error, plain.error) == (plain.tokens, None, None)
    assert 0 < engine.stats.accepted_draft_tokens < engine.stats.draft_tokens


@pytest.mark.parametrize(
    "word",
    [
        "word[max_tokens=3]: /[a-c]+/",
        'word[stop="c"]: /[a-c]*/',
        'word[suffix="c"]: /[a-c]*/',
        "word[lazy]: /[a-c]*c/",
        'word[max_tokens=4]: %json {"type": "integer"}',
        "word: /[a-c]{2}/ <[97]>?",
    ],
)
def test_any_rejected_drafts_leave_the_masks_of_a_new_matcher(word):
    def allowed(matcher, tokens):
        return as_bias(torch.tensor(matcher.mask(tokens))[None], zoo.VOCAB)[0].eq(0).nonzero().flatten().tolist()

    vocabulary, draw, letters = vocabulary_of(tokenizer(), zoo.VOCAB), random.Random(0), tokenizer().encode("abc.12")
    compiled = vocabulary.compile(f'start: (word ".")+\n{word}', "none")
    drafted, tokens = Matcher(compiled, vocabulary, [END]), []
    for _ in range(30):
        guesses = draw.choices([*letters, END], k=5)
        for count in range(len(guesses)):
            drafted.mask(tokens + guesses[: count + 1])
        options = allowed(Matcher(compiled, vocabulary, [END]), tokens)
        assert allowed(drafted, tokens) == options
        tokens.append(draw.choice([each for each in options if each != END]))
        drafted.check(tokens)


@pytest.mark.parametrize("drafts", [None, 3])
def test_mixed_steps_with_drafts_and_preemption(cases, drafts):
    engine = new_engine(max_cache_tokens=72, batch_max_tokens=8)
    asked = settings(regex=PATTERN, prompt_lookup_num_tokens=drafts, max_new_tokens=20)
    free, *bound = [engine.submit(prompt(7), max_new_tokens=20), *(engine.submit(ids, **asked) for ids, _ in cases)]
    drain(engine)
    assert [each.tokens for each in bound] == [tokens for _, tokens in cases]
    assert {each.finish_reason for each in bound} == {"stop"} and free.tokens == expected(prompt(7), max_new_tokens=20)
    stats = engine.stats
    assert stats.mixed_steps and stats.preemptions and (not drafts or stats.draft_tokens > stats.accepted_draft_tokens)


@pytest.mark.parametrize("way", [{}, {"do_sample": True, "top_k": 1}])
def test_generate_free_running_and_in_lockstep(cases, way):
    inputs = padded([ids for ids, _ in cases])
    output = generate_on(new_engine(), **inputs, **settings(regex=PATTERN, pad_token_id=0), **way)
    for row, (_, tokens) in zip(output[:, inputs["input_ids"].shape[1] :].tolist(), cases, strict=True):
        assert row[: len(tokens)] == tokens


@pytest.mark.parametrize("way", [{}, {"cache_implementation": "paged"}])
def test_the_tokenizers_end_token_serves_a_model_without_one(cases, way):
    (ids, tokens), asked = cases[0], settings(regex=PATTERN, eos_token_id=None)
    assert generate_on(new_engine(), torch.tensor([ids]), **asked, **way).flatten().tolist() == ids + tokens
    assert list(new_engine().submit(ids, **asked).stream()) == tokens


@pytest.mark.parametrize("way", [{"num_beams": 2}, {"custom_generate": transformers.GenerationMixin._sample}])
def test_transformers_own_loop_is_refused(way):
    with pytest.raises(mixpass.RequestError, match="regex needs the engine"):
        generate_on(new_engine(), torch.tensor([prompt(5)]), **settings(regex="a"), **way)


def test_a_model_that_loves_whitespace_still_ends():
    engine, blanks = new_engine(), {(94,): 50.0, (95,): 50.0}
    forms = [Answer, Answer.model_json_schema(), json.dumps(Answer.model_json_schema())]
    asked = settings(do_sample=True, max_new_tokens=500)
    requests = [engine.submit(prompt(4), json_schema=form, seed=at, **asked) for at, form in enumerate(forms)]
    small = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_pattern": " +"}}
    padding = engine.submit(prompt(4), json_schema=small, sequence_bias=blanks, **asked)
    drain(engine)
    for request in requests:
        Answer.model_validate_json(tokenizer().decode(request.tokens[:-1]), strict=True)
    assert regex.fullmatch(r"\[\s{20}\]<end>", tokenizer().decode(padding.tokens))


@pytest.mark.parametrize(
    ("more", "closed"),
    [
        ({}, 1),
        ({"additionalProperties": True}, 0),
        ({"required": ["b"]}, 0),
        ({"allOf": [{"required": ["b"]}]}, 0),
        ({"anyOf": [{"properties": {"b": {}}}]}, 0),
        ({"$defs": {"x": {"items": {"properties": {"b": {}}}}}, "default": {"properties": {"c": 1}}}, 2),
    ],
)
def test_an_object_gets_only_its_listed_keys_where_that_is_safe(more, closed):
    assert json_rule({"properties": {"a": {}}} | more).count('"additionalProperties":false') == closed


@pytest.mark.parametrize(
    ("tail", "template", "script", "text"),
    [
        ("<think>\n", None, "hm</think>\n\nz", "hm</think>\n\nab"),
        ("", "</think>", "<think>z</think>z", "<think>z</think>ab"),
        ("", "</think>", "a", "ab"),
        ("</think>", "</think>", "<think>", "ab"),
        ("", None, "<think>", "ab"),
        ("", "[/THINK]", "[THINK]z[/THINK]z", "[THINK]z[/THINK]ab"),
    ],
)
def test_it_starts_after_the_reasoning(tail, template, script, text):
    def scripted(ids, scores):
        return scores + 100 * (torch.arange(zoo.VOCAB) == [*wanted, *[END] * 9][ids.shape[1] - len(start)])

    start, wanted = tokenizer().encode("q" + tail), tokenizer().encode(script)
    asked = settings(tokenizer=tokenizer(template), regex="ab", logits_processor=[scripted])
    assert tokenizer().decode(list(new_engine().submit(start, **asked).stream())) == text + "<end>"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"json_schema": {"type": "colour"}}, "Invalid type: colour$"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "no text can match"),
        ({"json_schema": "{"}, "JSON object"),
        ({"json_schema": {"const": "a" * LONGEST_GRAMMAR}}, "over the limit"),
        ({"json_schema": {"properties": {f"k{key}": {} for key in range(1001)}}}, "optional properties in one"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": 3}, "must be a string"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"regex": "a", "tokenizer": None}, "needs tokenizer"),
        ({"regex": "a", "eos_token_id": -1}, "end token"),
        ({"regex": "a", "min_new_tokens": 2}, "minimum length"),
    ],
)
def test_refused(asked, message):
    with pytest.raises(mixpass.RequestError, match=message):
        new_engine().submit(prompt(3), **settings(**asked))


def test_settings_that_leave_no_token_fail_alone():
    engine = new_engine()
    stuck = engine.submit(prompt(3), **settings(regex="a", suppress_tokens=tokenizer().encode("a")))
    other = engine.submit(prompt(3), **settings(grammar='start: "a" "b"'))
    drain(engine)
    assert (stuck.tokens, type(stuck.error)) == ([], mixpass.RequestError)
    assert tokenizer().decode(other.tokens) == "ab<end>"
