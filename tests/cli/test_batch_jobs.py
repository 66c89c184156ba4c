"""`mixpass generate` on files: a row's own settings, and what a job writes."""

import json
import re
import time
from pathlib import Path

import pytest

from mixpass.cli import loading, progress
from mixpass.cli.arguments import parse
from mixpass.cli.prompts import token_ids
from mixpass.cli.tokenizer import load_tokenizer
from tests import oracle
from tests.cli.support import JOB, answer, byte_tokenizer, stored, tokens, write


def test_a_row_has_its_own_settings_and_fails_alone(command, capsys):
    letters = dict.fromkeys(byte_tokenizer()("x").input_ids, 100)
    parts = [{"role": "User", "content": [{"type": "text", "text": "two"}], "weight": 0}]
    write(
        rows := [
            {"prompt": "one", "max_tokens": 2, "Max Length": 1, "id": 7, "metadata": "mine", "user": 3},
            {"messages": parts, "prompt": None, "Max New Tokens": "5,0"},
            {"prompt": "one", "logit_bias": letters, "min_tokens": 2, "stop": "x"},
            {"prompt": "one", "n": 2, "temperature": 2, "seed": 1, "max_completion_tokens": 9},
            {"prompt": "one", "max_tokens": "many"},
            '{"prompt": ',
            {"text": "one"},
            {"prompt": "one", "echo": True},
            {"prompt": "x" * 600},
        ]
    )
    assert command(*JOB) == 1
    short, chat, stopped, drawn, *failed = stored()
    assert (short["input"], short["text"], short["finish_reason"]) == (rows[0], answer("one", 2), "length")
    assert [short["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [5, 2, 7]
    assert (chat["input"], chat["text"]) == (rows[1], answer("two", 5))
    assert (stopped["text"], stopped["finish_reason"]) == ("xx", "stop")
    assert drawn["usage"]["completion_tokens"] == 18
    assert drawn["text"] == drawn["choices"][0]["text"] != drawn["choices"][1]["text"]
    for result, cause in zip(
        failed, ["max_tokens", "not JSON", 'either "prompt"', "echo", "context length is 512"], strict=True
    ):
        assert cause in result["error"] and "text" not in result
    out, err = capsys.readouterr()
    assert not out and "in.jsonl, line 6: the row is not JSON" in err
    assert err.endswith("4 of 9 rows done, 5 failed, 3 cut by the length limit\n")
    assert re.findall(r'"([\w ]+)" is only copied .* "(\w+)"', err) == [("Max Length", "max_tokens")]


def test_no_end_token_or_stop_string_is_lost(command, shared_engine, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tokens("one")[3])
    tokenizer.save_pretrained(".")
    monkeypatch.setattr(shared_engine.model.generation_config, "stop_strings", ["xx"])
    write([{"prompt": "one"}, {"prompt": "one", "stop": "y", "logit_bias": {tokenizer("x").input_ids[0]: 100}}])
    assert command(*JOB) == 0
    ends = [(each["text"], each["finish_reason"]) for each in stored()]
    assert ends == [(answer("one", tokens("one").index(tokens("one")[3])), "stop"), ("", "stop")]


def test_a_role_that_the_template_drops_is_refused(command):
    Path("only.jinja").write_text("{% for m in messages if m.role in ['user', 'note'] %}<{{ m.content }}>{% endfor %}!")
    write([{"messages": [{"role": role, "content": "one"}]} for role in ("note", "human", "system")])
    assert command(*JOB, "--chat-template", "only.jinja") == 1
    assert ['role is "human"' in each.get("error", "") for each in stored()] == [False, True, False]
    assert "error" not in stored()[2]


def test_a_quoted_marker_is_text_unless_it_is_allowed(command):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(".")
    for flags, length in ([], len("<<end>>")), (["--allow-control-tokens"], 3):
        arguments = parse(["generate", ".", *flags])
        assert len(token_ids(load_tokenizer(arguments), {"prompt": "<end>"})) == length


def test_a_system_message_comes_from_the_flag_unless_the_row_has_its_own(command, capsys):
    chat = [{"role": "system", "content": "c"}, {"role": "user", "content": "one"}]
    own = {"System Prompt": "b"}
    write([{"Frage": "one", "system": "billing"}, {"Frage": "one"} | own, {"Frage": chat}, {"Frage": chat} | own])
    assert command(*JOB, "--system", "a", "--prompt-column", "frage") == 1
    *answered, twice = stored()
    assert [each["text"] for each in answered] == [answer(f"{system}><one") for system in "abc"]
    assert "keep one" in twice["error"] and answered[0]["input"] == {"Frage": "one", "system": "billing"}
    assert command("generate", "one", "--system", "a", "--raw") == 2 and "--system needs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "is empty"), (" \n", "is empty"), ("[]", "is empty"), ('["a",\n"b', "line 2"), ("{}", "no row can be read")],
)
def test_a_file_with_nothing_to_run_says_so(command, capsys, text, cause):
    Path("in.jsonl").write_text(text)
    assert command(*JOB) == 2 and cause in capsys.readouterr().err and not Path("out.jsonl").exists()


def test_a_log_gets_lines_at_growing_gaps(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_GAP", 0.01)
    with progress.waiting("Generating", 4, 1) as bar:
        bar.update()
        while "2/4" not in (err := capsys.readouterr().err):
            assert "\r" not in err
            time.sleep(0.005)
        time.sleep(0.3)
        bar.update()
    *lines, last = capsys.readouterr().err.splitlines()
    assert len(lines) < 10 and last.startswith("Generating: 3/4 (75%)")


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--no-prompt-lookup"],
        ["--prompt-lookup-num-tokens", "2"],
        ["--assistant-model", "small", "--num-draft-tokens", "2"],
    ],
)
@pytest.mark.usefixtures("free_drafts")
def test_drafts_change_no_answer(command, shared_engine, folder, capsys, flags):
    flags = [folder if flag == "small" else flag for flag in flags]
    drafts, prompt = shared_engine.stats.draft_tokens, "".join(map(chr, range(32, 256)))
    assert command("generate", prompt, *flags) == 0 and capsys.readouterr().out == answer(prompt) + "\n"
    assert (shared_engine.stats.draft_tokens > drafts) != ("--no-prompt-lookup" in flags)


@pytest.mark.parametrize(("budget", "config"), [(1, {}), (3, {}), (None, {"guidance_scale": 1.5})])
def test_the_default_drafts_refuse_nothing(command, monkeypatch, capsys, budget, config):
    model = oracle.shared_model("deepseek_v3")  # It is traced already.
    for name, setting in config.items():
        monkeypatch.setattr(model.generation_config, name, setting)
    compiled = oracle.exact(model, batch_max_tokens=budget)
    monkeypatch.setattr(loading, "compile_model", lambda *_: compiled)
    assert [command("generate", "ababab", "--json", *flags) for flags in ([], ["--no-prompt-lookup"])] == [0, 0]
    assert len({json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()}) == 1


def test_a_drafter_that_cannot_work_is_refused_at_the_start(command, capsys):
    assert command("generate", "one", "--use-mtp") == 2 and "use_mtp" in capsys.readouterr().err
    assert command("generate", "one", "--num-draft-tokens", "2") == 2 and "needs --use-mtp" in capsys.readouterr().err


def test_a_schema_comes_from_the_flag_unless_the_row_has_its_own(command, capsys):
    pytest.importorskip("llguidance")
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "~"
    tokenizer.save_pretrained(".")
    Path("schema.json").write_text('{"enum": [true, false]}', encoding="utf-8-sig")
    own = {"type": "json_schema", "json_schema": {"name": "own", "schema": {"const": 7}}}
    write([{"prompt": "one", "response_format": each} for each in (None, own, {"type": "text"})])
    assert command(*JOB, "--json-schema", "schema.json") == 0
    flagged, seven, free = (each["text"] for each in stored())
    assert isinstance(json.loads(flagged), bool) and (json.loads(seven), free) == (7, answer("one"))
    assert command("generate", "one", "--raw", "--json-schema", '{"const": "too long"}') == 0
    assert capsys.readouterr().err.count("prompt 1: the answer reached its limit") == 1
    assert command("generate", "--file", "in.jsonl", "--max-new-tokens", "1") == 0
    assert re.findall(r"line (\d): the answer reached its limit", capsys.readouterr().err) == ["2"]
    for schema, cause in ("{", "is not JSON"), ('{"type": "objet"}', "objet"), ("absent.json", "absent.json"):
        assert command("generate", "one", "--json-schema", schema) == 2
        assert cause in (err := capsys.readouterr().err) and "Generating" not in err


def test_rows_are_read_by_the_parsers_that_the_flags_name(command, capsys):
    Path("thinks.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}<think>")
    write([{"prompt": "one", "tools": [{"function": {"name": "f"}}]}, {"prompt": "two"}])
    flags = "--chat-template", "thinks.jinja", "--tool-call-parser", "hermes", "--reasoning-parser"
    assert command(*JOB, *flags) == 0
    assert [(result["text"], bool(result["reasoning_content"])) for result in stored()] == [("", True)] * 2
    assert command("generate", "one", "--raw", *flags) == 2 and "--raw turns off" in capsys.readouterr().err
