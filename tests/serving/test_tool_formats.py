"""Each family's tool calls, in samples written from its chat template or its encoder."""

# ruff: noqa: RUF001

import json
import re

import pytest
from transformers.utils.chat_parsing import parse_response

from mixpass.chat.params import ChatParams, FieldError
from mixpass.chat.reader import MessageReader
from mixpass.chat.template import chat_ids
from mixpass.chat.tools import AnswerSpec
from mixpass.hf.tool_formats import formats, tool_format
from mixpass.runtime.grammar import vocabulary_of
from tests.cli.support import byte_tokenizer

ARGUMENTS = {"city": ' "Köln" <b>\n', "zip": "50667", "days": 3, "at": {"x": [1.5, None]}}
PROPERTIES = {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}}
PROPERTIES["at"] = {"anyOf": [{"$ref": "#/$defs/At"}, {"type": "null"}]}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"At": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "get.weather", "parameters": SCHEMA}}]
TOOLS += [{"type": "function", "function": {"name": "get"}}]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [("get.weather", JSON), ("get", "{}")]


def dsml(block):
    return (
        f'\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="get.weather">\n'
        '<｜DSML｜parameter name="city" string="true"> "Köln" <b>\n</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="zip" string="true">50667</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="at" string="false">{"x": [1.5, null]}</｜DSML｜parameter>\n'
        f'</｜DSML｜invoke>\n<｜DSML｜invoke name="get">\n\n</｜DSML｜invoke>\n</｜DSML｜{block}>'
    )


GLM = (
    '\n<tool_call>get.weather\n<arg_key>city</arg_key>\n<arg_value> "Köln" <b>\n</arg_value>\n'
    "<arg_key>zip</arg_key>\n<arg_value>50667</arg_value>\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
    '<arg_key>at</arg_key>\n<arg_value>{"x": [1.5, null]}</arg_value>\n</tool_call>\n<tool_call>get\n</tool_call>'
)
SAMPLES = [
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get.weather\n```json\n{JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get.weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    ("deepseek_v32", dsml("function_calls")),
    ("deepseek_v4", dsml("tool_calls")),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get.weather:0<|tool_call_argument_begin|>"
        f"{JSON}<|tool_call_end|><|tool_call_begin|>functions.get:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    ("glm45", GLM),
    ("glm45", re.sub(r"\n(?=<(?!/arg_value))", "", GLM)),  # GLM-4.7 writes no line breaks
    (
        "hermes",
        f'\n<tool_call>\n{{"name": "get.weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>\n',
    ),
]
each_sample = pytest.mark.parametrize(("name", "sample"), SAMPLES, ids=[name for name, _ in SAMPLES])
TOKENIZER = byte_tokenizer()


def body(**fields):
    return ChatParams.of({"messages": [{"role": "user", "content": "Q"}], "tools": TOOLS} | fields)


def shape_of(calling, prompt="", **fields):
    return AnswerSpec(body(**fields), TOKENIZER, calling).reply_format(TOKENIZER.encode(prompt))


def read(shape, chunks, cut_short=False):
    reader, taken = MessageReader(shape), []
    for chunk in chunks:
        reader.feed(chunk)
        taken.append(reader.take())
    reader.finish(cut_short)
    content, reasoning, calls = zip(*taken, reader.take(), strict=True)
    return "".join(content), "".join(reasoning), [(call.name, call.arguments) for some in calls for call in some]


@each_sample
def test_cut_at_every_position(name, sample):
    shape, text = shape_of(formats()[name], "<think>"), "a < b</think>\n\nOne <moment>." + sample
    for chunks in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert read(shape, chunks) == ("One <moment>.", "a < b", CALLS)


@each_sample
def test_a_call_that_cannot_be_read_is_content(name, sample):
    shape = shape_of(formats()[name])
    broken = sample.strip().replace('"days"', "days").replace("days</arg_key>", "days")
    content, _, calls = read(shape, broken)
    assert calls == CALLS[1:] and broken.startswith(content) and "[1.5, null]" in content
    cut = sample[: sample.index("50667")].strip()
    assert read(shape, cut, cut_short=True) == (cut, "", [])
    assert read(shape_of(formats()[name], tool_choice="none"), sample) == (sample, "", [])
    assert read(shape_of(formats()[name], parallel_tool_calls=False), sample) == ("", "", CALLS[:1])


@each_sample
def test_the_format_is_known_by_its_marks_and_transformers_reads_its_template(name, sample):
    calling = tool_format(TOKENIZER, sample)
    message = parse_response("<think>R</think>A" + sample, calling.response_template, prefix="")
    assert calling == formats()[name] and (message["thinking"], message["content"]) == ("R", "A")
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["get.weather", "get"]


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("name", formats())
def test_forced_calls_pass_their_grammar_and_are_read_back(name, added):
    def accepts(text):
        matcher, ids = compiled.deep_copy(), tokenizer.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    calling, tokenizer = formats()[name], byte_tokenizer()
    text = calling.spell(CALLS)
    tokenizer.add_tokens(
        sorted(set(re.findall(r"｜DSML｜|<[|｜]tool.*?>|</?tool_call>", text))) * added, special_tokens=True
    )
    answering = AnswerSpec(body(tool_choice="required"), tokenizer, calling)
    compiled = vocabulary_of(tokenizer, len(tokenizer)).compile(answering.grammar, "none")
    assert accepts(text) and read(answering.reply_format([]), text) == ("", "", CALLS)
    assert not any(map(accepts, [text[:-1], text.replace(": 3", ': "3"'), calling.spell([("get", '{"a": 1}')]), "a"]))


def test_a_checkpoints_own_template_comes_first(monkeypatch):
    calls = {"open": "[CALLS]", "content": "json", "transform_each": True}
    calls["transform"] = {"function": {"name": "{f}", "arguments": "{a}"}}
    fields = {"reasoning": {"open": "[HM]", "close": "[SO]"}, "tool_calls": calls, "content": {}}
    monkeypatch.setattr(TOKENIZER, "response_template", {"start_anchor": "[BOT]", "fields": fields}, raising=False)
    text = f'R[SO]A[CALLS][{{"f": "get.weather", "a": {JSON}}}, {{"f": "get", "a": {{}}}}]'
    assert read(shape_of(tool_format(TOKENIZER, "<tool_call>"), "[CALLS] [BOT][HM]"), text) == ("A", "R", CALLS)
    assert read(shape_of(tool_format(TOKENIZER, "", formats()["hermes"])), text) == (text, "", [])


HISTORY = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "get", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "R"}]},
]


def rendered(calls, start="{{ tools | length if tools }}", **fields):
    tokenizer = byte_tokenizer()
    each_call = "{% for call in m.tool_calls %}{% set a = call.function.arguments %}" + calls + "{% endfor %}"
    tokenizer.chat_template = start + "{% for m in messages %}[{{ m.content }}]" + each_call + "{% endfor %}"
    return tokenizer.decode(chat_ids(body(**fields), tokenizer))


@pytest.mark.parametrize(
    ("calls", "prompt"),
    [
        ("{% for key, value in a.items() %}{{ key }}={{ value }}{% endfor %}", "2[Q][]a=1[R]"),
        ("{{ a | tojson }}", '2[Q][]{"a": 1}[R]'),
        ("{{ '!' + a }}", '2[Q][]!{"a": 1}[R]'),
        ("{{ a }}", '2[Q][]{"a": 1}[R]'),
        ("", '2[Q][<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>][R]'),
    ],
)
def test_earlier_calls_reach_any_template(calls, prompt):
    assert rendered(calls, messages=HISTORY) == prompt


def test_templates_that_lack_something():
    listed = rendered("", "{# <｜tool▁sep｜> #}")
    assert '{"name": "get"}' in listed and "tool_name<｜tool▁sep｜>" in listed and listed.endswith("][Q]")
    with pytest.raises(FieldError, match="leaves out tools' results"):
        rendered("", "{% set messages = messages | rejectattr('role', 'eq', 'tool') %}", messages=HISTORY)


@pytest.mark.parametrize("name", ["hermes", "glm45", "deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_json_under_a_grammar_may_spell_a_call_in_a_string(name):
    calling = formats()[name]
    quoted = json.dumps({"city": calling.spell([("get", "")]).replace("\n", "")}, ensure_ascii=False)
    calls = [("get.weather", quoted)]
    assert read(shape_of(calling, tool_choice="required"), calling.spell(calls)) == ("", "", calls)
    assert read(shape_of(calling, response_format={"type": "json_object"}), quoted) == (quoted, "", [])


@each_sample
def test_a_call_of_a_tool_that_is_not_allowed_is_content(name, sample):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    content, _, calls = read(shape_of(formats()[name], tool_choice=choice), sample)
    assert calls == CALLS[1:] and "get.weather" in content
