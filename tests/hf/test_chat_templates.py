"""The templates that mixpass brings. The expected texts are DeepSeek's encoders', unless they lose a message."""

# ruff: noqa: RUF001

import hashlib
import json

import pytest
from jinja2 import TemplateError
from tokenizers import processors

from mixpass.cli.arguments import parse
from mixpass.cli.prompts import token_ids
from mixpass.cli.tokenizer import load_tokenizer as load_for_command
from mixpass.hf.tokenizer import load_tokenizer, template_variables
from tests.cli.support import byte_tokenizer

BOS, END, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <b>"}}]
ARGUMENTS = {"city": 'a "b"\\ /\n😀', "items": [1, -2.5, {"x": None}], "on": True}
PARAMETERS = (
    '<｜DSML｜parameter name="city" string="true">a "b"\\ /\n😀</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="items" string="false">[1, -2.5, {"x": null}]</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="on" string="false">true</｜DSML｜parameter>'
)
CALLS = f'<｜DSML｜invoke name="f">\n{PARAMETERS}\n</｜DSML｜invoke>\n<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>'


def says(role, content, **rest):
    return {"role": role, "content": content, **rest}


def calls(*arguments):
    made = [{"id": f"c{at}", "function": {"name": "f", "arguments": each}} for at, each in enumerate(arguments)]
    return says("assistant", None, reasoning_content="R", tool_calls=made)


CHAT = [says("system", "S"), says("user", "Q"), says("assistant", "A", reasoning_content="R"), says("user", "Q2")]


def checkpoint(folder, model_type, tokens=(END, USER, ASSISTANT, "<think>", "</think>", "｜DSML｜"), template=None):
    """Its tokenizer puts BOS before plain text."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([BOS, *tokens])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, 256)])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {v: load_tokenizer(checkpoint(tmp_path_factory.mktemp(v), f"deepseek_{v}")) for v in ("v32", "v4")}


@pytest.fixture
def render(tokenizers):
    def apply(version, messages, **settings):
        settings = {"add_generation_prompt": True} | settings
        return tokenizers[version].apply_chat_template(messages, tokenize=False, **settings)

    return apply


@pytest.mark.parametrize("version", ["v32", "v4"])
def test_thinking_is_off_and_earlier_reasoning_is_dropped(render, version):
    opening = f"{BOS}S{USER}Q{ASSISTANT}</think>A{END}{USER}Q2"
    assert render(version, CHAT) == f"{opening}{ASSISTANT}</think>"
    assert render(version, CHAT, thinking=True) == f"{opening}{ASSISTANT}<think>"
    assert render(version, CHAT, enable_thinking=True) == f"{opening}{ASSISTANT}<think>"
    assert render(version, CHAT, add_generation_prompt=False) == opening
    continued = render(version, CHAT[:3], thinking=True, add_generation_prompt=False, continue_final_message=True)
    assert continued == f"{BOS}S{USER}Q{ASSISTANT}<think>R</think>A"


def test_a_developer_speaks_as_the_user(render):
    chat = [says("developer", "D")]
    assert render("v32", chat) == f"{BOS}{USER}\n\n# The user's message is: D{ASSISTANT}</think>"
    assert render("v4", chat) == f"{BOS}{USER}D{ASSISTANT}</think>"
    for version in ("v32", "v4"):
        assert "D" in render(version, [*chat, says("user", "Q")], thinking=True).partition(f"{USER}Q")[0]


@pytest.mark.parametrize("version", ["v32", "v4"])
def test_any_last_message_is_followed_by_the_assistants_turn(render, version):
    late, opens = says("system", "L"), f"{ASSISTANT}<think>"
    assert render(version, [late], thinking=True) == f"{BOS}L{opens}"
    assert render(version, [*CHAT[:2], late], thinking=True) == f"{BOS}S{USER}Q\n\nL{opens}"
    assert render(version, CHAT[:3], thinking=True) == f"{BOS}S{USER}Q{opens}R</think>A{END}{opens}"
    assert render(version, [*CHAT[:2], late, *CHAT[2:]]).startswith(f"{BOS}S{USER}Q\n\nL{ASSISTANT}</think>A")
    ending = {"v32": "</result>\n</function_results>\n\nL\n\n<think>", "v4": f"</tool_result>\n\nL{opens}"}
    chat = [CHAT[1], calls({}, {}), says("tool", "one", tool_call_id="c0"), late]
    assert render(version, chat, thinking=True).endswith("one" + ending[version])


def test_a_reminder_follows_the_marker_of_the_assistant(render):
    chat = [CHAT[1], says("latest_reminder", "L")]
    assert render("v4", chat) == f"{BOS}{USER}Q{ASSISTANT}</think><｜latest_reminder｜>L"


@pytest.mark.parametrize("spell", [dict, json.dumps, lambda given: json.dumps(given, indent=1, ensure_ascii=False)])
def test_tool_calls_and_their_results(render, spell):
    results = [says("tool", "two", tool_call_id="c1"), says("tool", "one", tool_call_id="c0")]
    chat = [says("user", "Q"), calls(spell(ARGUMENTS), spell({})), *results]
    assert render("v32", chat, thinking=True) == (
        f"{BOS}{USER}Q{ASSISTANT}<think>R</think>\n\n<｜DSML｜function_calls>\n{CALLS}\n</｜DSML｜function_calls>{END}"
        "\n\n<function_results>\n<result>one</result>\n<result>two</result>\n</function_results>\n\n<think>"
    )
    assert render("v4", [*chat, says("user", "Q2")], thinking=True, tools=TOOLS).endswith(
        f"{USER}Q{ASSISTANT}<think>R</think>\n\n<｜DSML｜tool_calls>\n{CALLS}\n</｜DSML｜tool_calls>{END}"
        f"{USER}<tool_result>one</tool_result>\n\n<tool_result>two</tool_result>\n\nQ2{ASSISTANT}<think>"
    )


@pytest.mark.parametrize(
    ("version", "settings", "opening", "digest"),
    [
        ("v32", {}, "S\n\n## Tools\n\nYou have", "660147a7718f"),
        ("v4", {"reasoning_effort": "high"}, "S\n\n## Tools\n\nYou have", "ddcde6b486c3"),
        ("v4", {"reasoning_effort": "max"}, "Reasoning Effort: Absolute maximum", "23253bae516b"),
    ],
)
def test_the_long_instructions_are_exact(render, version, settings, opening, digest):
    text = render(version, CHAT, tools=TOOLS, thinking=True, **settings)
    assert text.startswith(BOS + opening) and '\n{"name": "f", "description": "é <b>"}\n' in text
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(
    ("version", "messages", "settings", "words"),
    [
        ("v32", [says("critic", "x")], {}, "no role critic"),
        ("v4", [says("critic", "x")], {}, "no role critic"),
        ("v32", [says("tool", "x")], {}, "must answer a call"),
        ("v32", CHAT, {"thinking": "false"}, "true or false"),
        ("v4", CHAT, {"thinking": True, "reasoning_effort": "low"}, "high or max"),
        ("v4", CHAT, {"reasoning_effort": "max"}, "needs thinking"),
        ("v4", [says("user", [{"type": "image"}])], {}, "must be text"),
        *[("v4", [calls(bad)], {}, "JSON object") for bad in ("", "[1]", '{"a": 1', '{"a": b}', '{"a"}', "{} {}", 3)],
    ],
)
def test_what_the_format_cannot_say_is_refused(render, version, messages, settings, words):
    with pytest.raises(TemplateError, match=words):
        render(version, messages, **settings)


def test_a_server_is_offered_the_settings_and_nothing_else(tokenizers):
    both = {"thinking", "enable_thinking", "drop_thinking"}
    assert template_variables(tokenizers["v32"].chat_template) == both
    assert template_variables(tokenizers["v4"].chat_template) == both | {"reasoning_effort"}


def test_the_model_chooses_the_template_and_bos_comes_once(tmp_path, capsys):
    model, other = checkpoint(tmp_path / "model", "deepseek_v4"), checkpoint(tmp_path / "other", "deepseek_v32")
    tokenizer = load_for_command(parse(["generate", str(model), "--tokenizer", str(other)]))
    assert "brings its own for DeepSeek V4" in capsys.readouterr().err
    assert tokenizer.decode(token_ids(tokenizer, {"prompt": "Q"}, raw=True)) == f"{BOS}Q"
    assert tokenizer.decode(token_ids(tokenizer, {"prompt": "Q"})) == f"{BOS}{USER}Q{ASSISTANT}</think>"


def test_no_template_is_brought_where_it_does_not_belong(tmp_path, capsys):
    assert load_tokenizer(checkpoint(tmp_path / "a", "deepseek_v3")).chat_template is None
    assert load_tokenizer(checkpoint(tmp_path / "b", "deepseek_v32", template="own")).chat_template == "own"
    assert load_tokenizer(checkpoint(tmp_path / "c", "deepseek_v4"), "{{ messages }}").chat_template == "{{ messages }}"
    assert "mixpass" not in capsys.readouterr().err
    assert load_tokenizer(checkpoint(tmp_path / "d", "deepseek_v4", [END, USER, ASSISTANT])).chat_template is None
    assert "lacks <think>, </think>, ｜DSML｜" in capsys.readouterr().err
