"""Each family's tool calls, as its chat template prints them and with the slips that its users report."""

# ruff: noqa: RUF001

import functools
import json
import random
import re
from importlib.resources import files

import pytest

from mixpass.chat.arguments import argument_types, as_json, bare_value
from mixpass.chat.params import ChatParams, FieldError
from mixpass.chat.reader import MessageReader, Passage, ToolCall
from mixpass.chat.tools import AnswerSpec
from mixpass.hf import tool_formats
from mixpass.hf.tool_formats import FORMATS, tool_format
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
TOKENIZER = byte_tokenizer()


def each_call(call, before="", between="", after=""):
    """A template that prints the last message's calls. `f` is a call's function."""
    loop = "{% for c in messages[-1].tool_calls %}{% set f = c.function %}"
    return before + loop + call + "{{ " + json.dumps(between) + " if not loop.last }}{% endfor %}" + after


def glm(gap):
    pair = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{{{{ v if v is string else v | tojson }}}}</arg_value>{gap}"
    pairs = "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"
    return each_call("<tool_call>{{ f.name }}" + gap + pairs + "</tool_call>", between=gap)


def dsml(name):
    folder = files("mixpass.hf") / "chat_templates"
    return "".join((folder / f"{part}.jinja").read_text("utf-8") for part in ("dsml", name))


DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
V4 = "deepseek_v4, as text"  # A bare family name would be skipped where transformers cannot run the model.
TEMPLATES = {
    "deepseek_v3": each_call(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
        between="\n",
        **DEEPSEEK,
    ),
    "deepseek_v31": each_call(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}<｜tool▁call▁end｜>", **DEEPSEEK
    ),
    "deepseek_v32": dsml("deepseek_v32"),
    V4: dsml("deepseek_v4"),
    "glm45": glm("\n"),
    "glm45, as 4.7 writes it": glm(""),
    "hermes": each_call("<tool_call>\n{{ f | tojson(ensure_ascii=true) }}\n</tool_call>", between="\n"),
    "kimi_k2": each_call(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "mistral": each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}
each_format = pytest.mark.parametrize("calling", FORMATS.values(), ids=FORMATS)
each_template = pytest.mark.parametrize("name", TEMPLATES)


def printed(name, calls):
    made = [{"function": {"name": tool, "arguments": arguments}} for tool, arguments in calls]
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": made}]
    text = TOKENIZER.apply_chat_template(chat, chat_template=TEMPLATES[name], tokenize=False)
    return text.split("Q<｜Assistant｜></think>\n\n", 1)[-1].removesuffix("<｜end▁of▁sentence｜>")


@functools.cache
def sample(name):
    return printed(name, [("get.weather", ARGUMENTS), ("get", {})])


def body(**fields):
    return ChatParams.of({"messages": [{"role": "user", "content": "Q"}], "tools": TOOLS} | fields)


def shape_of(calling, prompt="", **fields):
    calling = FORMATS[calling.partition(",")[0]] if isinstance(calling, str) else calling
    return AnswerSpec(body(**fields), TOKENIZER, calling).reply_format(TOKENIZER.encode(prompt))


def parts_of(shape, chunks, cut_short=False):
    reader, parts = MessageReader(shape), []
    for chunk in chunks:
        reader.feed(chunk)
        parts += reader.take_parts()
    reader.finish(cut_short)
    return parts + reader.take_parts()


def summary(parts):
    texts = ("".join(p.text for p in parts if isinstance(p, Passage) and p.is_reasoning == kind) for kind in (0, 1))
    return *texts, [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


def read(shape, text, cut_short=False):
    """The content, the reasoning and the calls, which must be the same whole and a character at a time."""
    whole = summary(parts_of(shape, [text], cut_short))
    assert summary(parts_of(shape, text, cut_short)) == whole
    return whole


@each_template
def test_random_calls_are_printed_cut_and_read_back(name):
    def string():
        return "".join(draw.choices(pieces, k=draw.randrange(5)))

    def value(kind):
        return {
            "string": string,
            "number": lambda: draw.choice([0, -7, 2.5, 1e-9, 7300000000000000123, 10**40]),
            "boolean": lambda: draw.random() < 0.5,
            "null": lambda: None,
            "array": lambda: [string(), None, 2**70][: draw.randrange(4)],
            "object": lambda: {string(): [string()]},
        }[kind]()

    draw, kinds = random.Random(name), ["string"] * 4 + ["number", "boolean", "null", "array", "object"]
    pieces = [*' \n\t"\\{}[]<>/é😀\0', "x", "```", "\\n", "007", "12", "null", "true", '"a"', "</think>", "[THINK]"]
    # Nothing is escaped in a bare string, so one that spells a value's end and the next one's start is two values.
    pieces += [mark for mark in re.findall(r"<[^<>]+>|\[[A-Z_]+]", sample(name)) if "name=" not in mark] * 2
    pieces = [piece for piece in pieces if not re.match(r"<arg_|</｜DSML｜\w+_calls", piece)]
    keys = {f"{kind} {at}": kind for at, kind in enumerate(kinds)}
    schema = {"properties": {key: {"type": kind} for key, kind in keys.items()}}
    names = ["a", "function", "functions.b-c:1", "mcp__x__y_2", "$search"]
    shape = shape_of(name, "<think>", tools=[{"function": {"name": each, "parameters": schema}} for each in names])
    for _ in range(40):
        calls = [
            (draw.choice(names), {key: value(keys[key]) for key in draw.sample(list(keys), draw.randrange(4))})
            for _ in range(draw.randint(1, 3))
        ]
        text = "a < b</think>\n\nOne <moment>.\n" + printed(name, calls)
        cuts = sorted(draw.sample(range(len(text)), min(len(text), draw.choice([0, 3, 40, 400]))))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        expected = [(tool, json.dumps(arguments, ensure_ascii=False)) for tool, arguments in calls]
        assert summary(parts_of(shape, chunks)) == ("One <moment>.", "a < b", expected), text


@each_template
def test_a_string_may_quote_whole_calls(name):
    arguments = {"city": f"As in {printed(name, [('get.weather', {'zip': '1', 'days': 2})] * 2)}.", "days": 1}
    text = printed(name, [("get.weather", arguments), ("get", {})])
    assert read(shape_of(name), text) == (
        "",
        "",
        [("get.weather", json.dumps(arguments, ensure_ascii=False)), CALLS[1]],
    )
    cut = text[: text.index("As in") + len(arguments["city"])]
    assert read(shape_of(name), cut, cut_short=True) == (cut, "", [])


@each_template
def test_a_number_keeps_its_digits(name):
    digits = "[0.12345678901234567890123, 1E+400, " + "9" * 5000 + "]"
    text = printed(name, [("get.weather", {"at": {"x": 7}})]).replace("7", digits)
    assert read(shape_of(name), text)[2] == [("get.weather", '{"at": {"x": ' + digits + "}}")]


@each_template
def test_calls_in_the_reasoning_are_made_only_if_they_end_it(name):
    shape, calls = shape_of(name, "<think>"), sample(name)
    assert read(shape, f"R{calls}") == read(shape, f"R{calls}</think>\n") == ("", "R", CALLS)
    assert read(shape, f"R{calls}Done.") == ("Done.", "R", CALLS)
    assert read(shape, f"R{calls}</think>No.") == ("No.", f"R{calls}", [])
    assert read(shape, f"R{calls} Hm.</think>") == ("", f"R{calls} Hm.", [])
    assert read(shape, f"R{calls}</think>{calls}") == ("", f"R{calls}", CALLS)
    assert read(shape, f"R{calls} Again:{calls}") == ("", f"R{calls} Again:", CALLS)
    assert read(shape, f"R{calls}", cut_short=True) == ("", f"R{calls}", [])


@each_template
def test_what_is_no_call_is_content(name):
    shape, calls = shape_of(name), sample(name)
    broken = calls.replace('"days"', "days").replace("days</arg_key>", "days")
    content, _, found = read(shape, broken)
    assert found == CALLS[1:] and broken.startswith(content) and "[1.5, null]" in content
    prose = "I write " + " or ".join(re.findall(r"<[^<>]+>|\[[A-Z_]+]", calls)[:2]) + " here."
    assert read(shape, prose + calls) == (prose, "", CALLS)
    assert read(shape_of(name, tool_choice="none"), calls) == (calls, "", [])
    assert read(shape_of(name, parallel_tool_calls=False), calls + "More.") == ("", "", CALLS[:1])
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    content, _, found = read(shape_of(name, tool_choice=choice), calls)
    assert found == CALLS[1:] and "get.weather" in content


@each_template
def test_a_call_that_is_cut_anywhere_is_whole_or_content(name):
    shape, text = shape_of(name), printed(name, [("get.weather", ARGUMENTS)])
    for end in range(len(text) + 1):
        content, _, calls = summary(parts_of(shape, [text[:end]], cut_short=True))
        assert calls == CALLS[:1] or (content, calls) == (text[:end], [])
    assert calls


def test_parts_come_in_their_order():
    call = printed("hermes", [("get", {})])
    parts = parts_of(shape_of("hermes"), [f"[THINK]R[/THINK]A{call}B{call}"])
    assert [part[0] for part in parts] == ["R", "A", 0, "B", 1]


INVOKE, DAYS = '<｜DSML｜invoke name="get.weather">', '<｜DSML｜parameter name="days"'
KIMI = '<|tool_call_begin|>{}<|tool_call_argument_begin|> {{"days": 3}} <|tool_call_end|>'
KIMI_IDS = ["get.weather:7", " functions.get.weather:0 ", "functions_get_weather_1", "functionsgetweather5"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_v3", '<｜tool▁call▁begin｜>function<｜tool▁sep｜>get.weather\n```json\n{"days": 3}\n```\n'),
        ("deepseek_v3", '<｜tool▁call▁begin｜>get.weather<｜tool▁sep｜>{"days":3}<｜tool▁calls▁end｜>'),
        (V4, f"{INVOKE}{DAYS}>3</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>"),
        (V4, f'<｜DSML｜function_calls>{INVOKE}{DAYS} string="false"> 3\n</｜DSML｜parameter>'),
        (V4, f"{INVOKE}{DAYS}>3" + "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>" * 2),
        ("glm45", "<tool_call>get.weather<arg_key> days </arg_key> <arg_value>3</arg_value>"),
        ("hermes", '<tool_call>{"arguments": "{\\"days\\": 3}", "name": "get.weather"}</tool_call>'),
        ("hermes", '<tool_call>\n```json\n{"name": "get.weather", "parameters": {"days": 3}}\n```\n</tool_call>'),
        ("mistral", '[TOOL_CALLS]get.weather[CALL_ID]abcdefghi[ARGS]{"days": 3}'),
        ("mistral", '[TOOL_CALLS]get.weather{"days": 3}'),
        ("mistral", '[TOOL_CALLS] [{"name": "get.weather", "arguments": {"days": 3}, "id": "abcdefghi"}]'),
        ("kimi_k2", "<|tool_call_section_begin|>" + KIMI.format("functions.get.weather") + "<|tool_call_section_end|>"),
        *[("kimi_k2", KIMI.format(call_id)) for call_id in KIMI_IDS],
    ],
)
def test_the_slips_of_real_models(name, text):
    assert read(shape_of(name), text) == ("", "", [("get.weather", '{"days": 3}')])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (V4, '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get"/>\n</｜DSML｜tool_calls>', "{}"),
        (V4, f'<｜DSML｜invoke name="get">{DAYS} string="true">3</｜DSML｜parameter>', '{"days": "3"}'),
        (V4, f'<｜DSML｜invoke name="get">{DAYS} string="false">a</｜DSML｜parameter>', '{"days": "a"}'),
        ("glm45", "<tool_call>get", "{}"),
        ("kimi_k2", "<|tool_call_begin|>functions.get:0<|tool_call_argument_begin|><|tool_call_end|>", "{}"),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": "\n\\ud83d"}}</tool_call>', '{"a": "\\n\\ud83d"}'),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "get", "a": 1}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "get", "arguments": ' + "[" * 5000 + "</tool_call>", None),
        ("glm45", "Use <tool_call>...</tool_call> or <tool_call> tags", None),
        ("kimi_k2", KIMI.format("call_3"), None),
    ],
    ids=range(11),
)
def test_odd_calls(name, text, arguments):
    assert read(shape_of(name), text) == ((text, "", []) if arguments is None else ("", "", [("get", arguments)]))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"enum": [1, "2"]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"const": True}, "true", True),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "3", "3"),
        ({"type": ["string", "integer"]}, "2.5", "2.5"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, '"a"', '"a"'),
        ({"oneOf": [{"maxLength": 3}, {"type": "boolean"}]}, "3", "3"),
        ({"$ref": "#/definitions/a~1b%20c"}, "3", "3"),
        ({"$ref": "#/components/0"}, "3", "3"),
        ({"$ref": "#word"}, "3", "3"),
        ({"anyOf": [{"$ref": "#/properties/key"}, {"type": "string"}]}, "3", "3"),
        ({"$ref": "#/nowhere"}, "[3]", [3]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, text, value):
    word = {"type": "string", "$anchor": "word"}
    shared = {"definitions": {"a/b c": word}, "components": [word], "$defs": {"All": {"properties": {"key": schema}}}}
    for root in (
        {"properties": {"key": schema}},
        {"allOf": [{"$ref": "#/$defs/All"}]},
        {"additionalProperties": schema},
    ):
        assert as_json(bare_value(text, argument_types(root | shared, "key", text))) == json.dumps(value)


@each_template
def test_the_format_is_known_by_its_template(name):
    assert tool_format(TOKENIZER, TEMPLATES[name]) == FORMATS[name.partition(",")[0]]


def accepted(spec, tokenizer=TOKENIZER):
    def accepts(text):
        matcher, ids = compiled.deep_copy(), tokenizer.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    compiled = vocabulary_of(tokenizer, len(tokenizer)).compile(spec.grammar, "none")
    return accepts


@pytest.mark.parametrize("added", [False, True])
@each_format
def test_forced_calls_pass_their_grammar_and_are_read_back(calling, added):
    tokenizer, text = byte_tokenizer(), calling.spell(CALLS)
    marks = sorted(set(re.findall(r"｜DSML｜|<[|｜]tool.*?>|</?tool_call>|\[[A-Z_]+]", text)))
    tokenizer.add_tokens(marks * added, special_tokens=True)
    spec = AnswerSpec(body(tool_choice="required"), tokenizer, calling)
    accepts, shape = accepted(spec, tokenizer), spec.reply_format([])
    assert accepts(text) and read(shape, text) == read(shape_of(calling), text) == ("", "", CALLS)
    assert not any(map(accepts, [text[:-1], text.replace(": 3", ': "3"'), calling.spell([("get", '{"a": 1}')]), "a"]))
    assert all(mark in shape.markup for mark in marks)


@each_format
def test_json_under_a_grammar_may_spell_a_call_in_a_string(calling):
    quoted = json.dumps({"city": calling.spell([("get", "{}")]).replace("\n", "")}, ensure_ascii=False)
    calls = [("get.weather", quoted)]
    assert read(shape_of(calling, tool_choice="required"), calling.spell(calls)) == ("", "", calls)
    assert read(shape_of(calling, response_format={"type": "json_object"}), quoted) == (quoted, "", [])


@pytest.mark.parametrize(
    "hard",
    [
        {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        {"anyOf": [{"type": "string", "pattern": r"(a)\1"}, {"type": "number", "multipleOf": 0.0001234}]},
        {"properties": {"enum": {"pattern": r"\ba"}}, "patternProperties": {"^(?!a)": {}}},
    ],
)
def test_a_pattern_that_cannot_be_enforced_fails_only_a_strict_tool(hard):
    def spec(strict):
        schema = {"properties": {"pattern": hard, "b": {"type": "string", "pattern": "^b$"}}}
        tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
        return AnswerSpec(body(tools=tools, tool_choice="required"), TOKENIZER, FORMATS["mistral"])

    accepts = accepted(spec(False))
    assert accepts('[TOOL_CALLS]f[ARGS]{"pattern": "-", "b": "b"}') and not accepts('[TOOL_CALLS]f[ARGS]{"b": "c"}')
    with pytest.raises(ValueError, match="cannot be compiled"):
        accepted(spec(True))


@each_template
def test_a_free_call_that_breaks_a_strict_schema_is_content(name, caplog):
    properties = {"a": {"type": "number", "multipleOf": 0.01}, "b": {"$ref": "#/$defs/B"}}
    schema = {"properties": properties, "required": ["a"], "additionalProperties": False}
    schema |= {"$defs": {"B": {"pattern": r"^(?!x)\p{L}+$"}}, "patternProperties": {"^n": {"type": "integer"}}}
    strict, lax = (
        shape_of(name, tools=[{"function": {"name": "f", "parameters": schema, "strict": each}}]) for each in (1, 0)
    )
    good = {"n1": 2.0, "b": "é", "a": 0.07}
    assert read(strict, printed(name, [("f", good)]))[2] == [("f", json.dumps(good, ensure_ascii=False))]
    assert not caplog.messages
    for bad in ({}, good | {"a": 0.075}, good | {"b": "x"}, good | {"c": 1}, good | {"n1": 1.5}):
        text = printed(name, [("f", bad)])
        assert read(strict, text) == (text, "", []) and read(lax, text)[2]
    assert "strict tool 'f' breaks its schema at 'required'" in caplog.messages[0]


@pytest.mark.parametrize(
    "rule", [{"$ref": "other.json"}, {"type": "str"}, {"pattern": "^(a|a)+$"}, {"$ref": "#/$defs/0"}]
)
def test_a_strict_schema_that_cannot_be_followed_loses_no_call(rule, caplog, monkeypatch):
    monkeypatch.setattr("mixpass.chat.strict.MOST_SECONDS", 0.02)
    doubling = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)} | {"40": {}}
    schema = {"properties": {"a": rule}, "$defs": doubling}
    shape = shape_of("mistral", tools=[{"function": {"name": "f", "parameters": schema, "strict": True}}])
    assert read(shape, printed("mistral", [("f", {"a": "a" * 60 + "!"})]))[2] and "could not be checked" in caplog.text


PATCH_GRAMMAR = r"""start: "*** Begin" LF line+ "*** End" LF?  // a "comment" with a /
line: ("+" | "-") /(.*)/ LF -> line
%import common.LF"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            PATCH_GRAMMAR,
            ['*** Begin\n+a "b" \\n\té\n-\n*** End', "*** Begin\n+\n*** End\n"],
            ["*** Begin\n+a\nb\n*** End"],
        ),
        (r'start: /[^a-c\n]{2}\/(?s:.)./ "x\""i', ['"\\/\n\tX"', 'é /a"x"'], ['a\\/\n\tX"', 'dd/\n\nx"', '"/aax"']),
        (
            '?start: (Q | "!".."#") WS INT\n%import common (INT, WS)\n%import common.ESCAPED_STRING -> Q',
            ['"a\\"b"\n2', '" 1'],
            ["#\\n2"],
        ),
        ('start: "(" start ")" | /[0-9]+/ "\\n"\n%ignore " "', ["(( 12\n) )"], ["(1\n", "(1)"]),
    ],
)
@pytest.mark.parametrize("calling", ["hermes", "deepseek_v32"])
def test_a_forced_custom_tool_follows_its_lark_grammar(calling, grammar, good, bad):
    tools, calling = [{"function": {"name": "f", "input_grammar": grammar}}], FORMATS[calling]
    accepts = accepted(AnswerSpec(body(tools=tools, tool_choice="required"), TOKENIZER, calling))
    for text in good + bad:
        assert accepts(calling.spell([("f", json.dumps({"input": text}, ensure_ascii=False))])) == (text in good), text


@pytest.mark.parametrize(
    "grammar",
    [
        "start: %json {}",
        "start: <|a|>",
        "start: /(?x)a b/",
        "start: missing",
        "start: /./ start?",
        'start: /./\n%ignore " "',
    ],
)
def test_a_lark_grammar_that_cannot_be_enforced_is_refused(grammar):
    tools = [{"function": {"name": "f", "input_grammar": grammar}}]
    with pytest.raises(ValueError, match="grammar cannot be"):
        accepted(AnswerSpec(body(tools=tools, tool_choice="required"), TOKENIZER, FORMATS["hermes"]))


@pytest.mark.parametrize(
    ("prompt", "prefill", "text", "expected"),
    [
        ("", "<think>So", " far.</think>A", ("A", " far.", [])),
        ("<think>", "So", " far.</think>A", ("A", " far.", [])),
        ("<think></think>", "a <", "\n<think>", ("\n<think>", "", [])),
        ("", "One:", " \n", (" \n", "", [])),
        ("", "<tool_call>get.weather", "<arg_key>days</arg_key><arg_value>3</arg_value>", ("", "", ['{"days": 3}'])),
        ("", "<tool_call>get</tool_call>", "", ("", "", [])),
    ],
)
def test_a_prefill_is_continued_and_not_repeated(prompt, prefill, text, expected):
    chat = {"messages": [{"role": "assistant", "content": prefill}], "continue_final_message": True}
    content, reasoning, calls = read(shape_of("glm45", prompt + prefill, **chat), text)
    assert (content, reasoning, [arguments for _, arguments in calls]) == expected


def test_json_that_a_prefill_begins_is_refused():
    chat = {"messages": [{"role": "assistant", "content": '{"a":'}], "continue_final_message": True}
    with pytest.raises(FieldError, match="has begun JSON"):
        shape_of("hermes", response_format={"type": "json_object"}, **chat)


def own(monkeypatch, calls, prompt="", **fields):
    template = {"start_anchor": "[BOT]", "fields": {"tool_calls": calls, "content": {}} | fields}
    monkeypatch.setattr(TOKENIZER, "response_template", template, raising=False)
    return shape_of(tool_format(TOKENIZER, "<tool_call>"), prompt)


def test_a_checkpoints_own_template_comes_first(monkeypatch):
    calls = {"open": "[CALLS]", "content": "json", "transform_each": True}
    calls["transform"] = {"function": {"name": "{f}", "arguments": "{a}"}}
    shape = own(monkeypatch, calls, "[CALLS] [BOT][HM]", reasoning={"open": "[HM]", "close_pattern": r"\[SO]\s*"})
    text = f'R[SO] A[CALLS][{{"f": "get.weather", "a": {JSON}}}, {{"f": "get", "a": {{}}}}]'
    assert read(shape, text) == ("A", "R", CALLS)
    assert read(shape_of(tool_format(TOKENIZER, "", FORMATS["hermes"])), text) == (text, "", [])


def test_an_own_templates_call_may_spell_its_closing_mark(monkeypatch):
    shape = own(monkeypatch, {"open": "<c>", "close": "</c>", "content": "json", "repeats": True})
    call = '<c>{"name": "get", "arguments": {"a": "</c>"}}</c>'
    assert read(shape, f"{call}<c>no</c>{call}") == ("<c>no</c>", "", [("get", '{"a": "</c>"}')] * 2)


PAIRS = {"open_pattern": r"<f=(?P<name>\S+?)>", "close": "</f>", "content": "xml-inline"}
PAIRS["content_args"] = {"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+)"}
PAIRS["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}


def test_an_own_templates_bare_values_get_their_types(monkeypatch):
    own(monkeypatch, PAIRS)
    schema = {"properties": {"a": {"enum": [1]}, "b": {"allOf": [{"type": "number"}]}, "c": {"type": "string"}}}
    shape = shape_of(tool_format(TOKENIZER, ""), tools=[{"function": {"name": "g", "parameters": schema}}])
    calls = [("g", '{"a": 1, "b": 7300000000000000123, "c": "2"}')]
    assert read(shape, "<f=g>a=1 b=7300000000000000123 c=2</f>") == ("", "", calls)


def test_a_key_that_transformers_would_overlook_is_refused(monkeypatch):
    by_key = {"value_parser_by": {"group": "key", "parsers": {}}}
    monkeypatch.setattr(tool_formats, "parse_response", lambda *_, **__: {"call": {"a": "1"}})  # as 5.17 does
    with pytest.raises(FieldError, match="value_parser_by needs a newer release"):
        own(monkeypatch, PAIRS | {"content_args": PAIRS["content_args"] | by_key})
