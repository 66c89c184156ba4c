"""`mixpass generate` on files: what it reads, a row's own settings, and resuming."""

import fcntl
import functools
import io
import json
import re
import time
from pathlib import Path

import pytest

from mixpass.cli import loading, progress
from mixpass.cli.prompts import read_rows
from mixpass.errors import RequestError
from tests import oracle
from tests.cli.support import byte_tokenizer

PROMPTS = ["one", "two", "thrée", "four", "five", "six"]
JOB = ("generate", "--file", "in.jsonl", "--output", "out.jsonl")


@functools.cache
def tokens(prompt):
    return oracle.greedy(oracle.shared_model("deepseek_v3"), byte_tokenizer()(f"<{prompt}>").input_ids, 6)[0]


def answer(prompt, new=6):
    return byte_tokenizer().decode(tokens(prompt)[:new])


def decoded_tokens(stats):
    return stats.decode_tokens - stats.draft_tokens + stats.accepted_draft_tokens


def write(rows):
    Path("in.jsonl").write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


def stored():
    return sorted(map(json.loads, Path("out.jsonl").read_text().splitlines()), key=lambda result: result["index"])


def test_a_row_has_its_own_settings_and_fails_alone(command, capsys):
    letters = dict.fromkeys(byte_tokenizer()("x").input_ids, 100)
    parts = [{"role": "User", "content": [{"type": "text", "text": "two"}], "weight": 0}]
    write(
        rows := [
            {"prompt": "one", "max_tokens": 2, "System": "S", "id": 7, "metadata": "mine", "user": 3},
            {"messages": parts, "prompt": None, "max_new_tokens": 1},
            {"prompt": "one", "logit_bias": letters, "min_tokens": 2, "stop": "x"},
            {"prompt": "one", "n": 2, "temperature": 2, "seed": 1, "max_completion_tokens": 9},
            {"prompt": "one", "max_tokens": "many"},
            '{"prompt": ',
            {"text": "one"},
            {"prompt": "one", "echo": True},
        ]
    )
    assert command(*JOB) == 1
    short, chat, stopped, drawn, *failed = stored()
    assert (short["input"], short["text"], short["finish_reason"]) == (rows[0], answer("one", 2), "length")
    assert [short["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [5, 2, 7]
    assert (chat["input"], chat["text"]) == (rows[1], answer("two"))
    assert (stopped["text"], stopped["finish_reason"]) == ("xx", "stop")
    assert drawn["usage"]["completion_tokens"] == 18
    assert drawn["text"] == drawn["choices"][0]["text"] != drawn["choices"][1]["text"]
    for result, cause in zip(failed, ["max_tokens", "not JSON", 'either "prompt"', "echo"], strict=True):
        assert cause in result["error"] and "text" not in result
    out, err = capsys.readouterr()
    assert not out and "in.jsonl, line 6: the row is not JSON" in err and "4 of 8 rows failed" in err
    assert re.findall(r'"(\w+)" is only copied .* "(\w+)"', err) == [
        ("System", "messages"),
        ("max_new_tokens", "max_tokens"),
    ]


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
    write([{"messages": [{"role": role, "content": "one"}]} for role in ("note", "human")])
    assert command(*JOB, "--chat-template", "only.jinja") == 1
    assert ['role is "human"' in each.get("error", "") for each in stored()] == [False, True]


def test_a_job_resumes_from_wherever_it_was_cut(command, shared_engine):
    write([{"prompt": prompt} for prompt in PROMPTS])
    assert command(*JOB, "--resume") == 0
    whole, line_end = Path("out.jsonl").read_bytes(), Path("out.jsonl").read_bytes().index(b"\n")
    earlier = json.dumps({"index": 1, "input": {"prompt": "two"}, "finish_reason": "length", "text": answer("two")})
    cuts = [(whole[:3], 6), (whole[: line_end + 30] + bytes(9), 5), (whole[:line_end], 5), (whole[:-9], 1), (whole, 0)]
    for left, missing in [*cuts, (f"{earlier}\r\n".encode(), 5)]:
        Path("out.jsonl").write_bytes(left)
        decoded = decoded_tokens(shared_engine.stats)
        assert command(*JOB, "--resume") == 0
        assert [each["text"] for each in stored()] == list(map(answer, PROMPTS))
        assert decoded_tokens(shared_engine.stats) - decoded == 5 * missing


def test_ctrl_c_says_how_to_go_on_and_another_input_is_refused(command, shared_engine, monkeypatch, capsys):
    def refusal(*flags):
        before = Path("out.jsonl").read_bytes(), Path("in.jsonl").read_bytes()
        assert command(*JOB, *flags) == 2
        assert (Path("out.jsonl").read_bytes(), Path("in.jsonl").read_bytes()) == before
        return capsys.readouterr().err

    def step(real=shared_engine.step):
        if Path("out.jsonl").read_text():
            raise KeyboardInterrupt
        return real()

    write(rows := [{"prompt": prompt} for prompt in PROMPTS])
    with monkeypatch.context() as patch:
        patch.setattr(shared_engine, "step", step)
        assert command(*JOB) == 130
    assert f"{len(stored())} of 6 rows are done. They are in out.jsonl: run the same" in capsys.readouterr().err
    assert "add --resume" in refusal()
    assert "line 1 is not a result" in refusal("--resume", "--output", "in.jsonl")
    with open("out.jsonl") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job" in refusal("--resume")
    write([*rows[:-1], {"prompt": "not yet run"}])
    assert "another input" in refusal("--resume")
    Path("out.jsonl").write_text('{"index": 0, "prompt": "whole, but with no line end"}')
    assert "line 1 is not a result" in refusal("--resume")


TWO = [{"prompt": 'a, "b"\nc', "id": "1"}, {"prompt": "é", "id": "2"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(TWO, indent=2)),
        ("a.jsonl", json.dumps(TWO)),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, TWO))),
        ("a.csv", '\ufeffid,prompt\r\n1,"a, ""b""\r\nc"\r\n,\r\n2,é\r\n'),
        ("a.CSV", '"Prompt";id\n"a, ""b""\nc";1\né;2;\n'),
        ("a.csv", 'id, prompt\n1, "a, ""b""\nc"\n2, é'),
        ("a.tsv", 'prompt\tid\n"a, ""b""\nc"\t1\né\t2'),
    ],
)
def test_files_as_people_have_them(tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_bytes(text.encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    (tmp_path / "63").write_bytes(text.encode())  # as a shell names a pipe
    for path in tmp_path / name, Path("-"), tmp_path / "63":
        assert [(row.record, row.fault) for row in read_rows(path)] == [(record, None) for record in TWO]


def test_tables_of_one_column_and_rows_that_spill(tmp_path, monkeypatch, capsys):
    def rows(text):
        (tmp_path / "a.csv").write_text(text)
        return [row.fault or row.record["prompt"] for row in read_rows(tmp_path / "a.csv")]

    assert rows("prompt\na, b\n" + "c" * 200_000) == ["a, b", "c" * 200_000]
    assert rows("a, b\nc") == ["a, b", "c"] and "each line is taken as a prompt" in capsys.readouterr().err
    assert "more cells" in rows("prompt,id\na,b,1\nc,2")[0] and rows("prompt,id\na,b,1\nc,2")[1] == "c"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"[INST] a\n{b}")))
    assert [row.record["prompt"] for row in read_rows(Path("-"))] == ["[INST] a", "{b}"]
    for text, cause in (
        ("question,id\na,1", 'a column named "prompt"'),
        ("# exported\nprompt,id\na,1", "in its first line"),
        ('prompt,id\na,1\n"b,2\nc,3', "line 3 is not CSV"),
    ):
        with pytest.raises(RequestError, match=cause):
            rows(text)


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
def test_drafts_change_no_answer(command, shared_engine, capsys, flags):
    oracle.one_layer().save_pretrained("small")
    drafts, prompt = shared_engine.stats.draft_tokens, "".join(map(chr, range(32, 256)))
    assert command("generate", prompt, *flags) == 0 and capsys.readouterr().out == answer(prompt) + "\n"
    assert (shared_engine.stats.draft_tokens > drafts) != ("--no-prompt-lookup" in flags)


@pytest.mark.parametrize(("budget", "config"), [(1, {}), (3, {}), (None, {"guidance_scale": 1.5})])
def test_the_default_drafts_refuse_nothing(command, monkeypatch, capsys, budget, config):
    model = oracle.one_layer()
    vars(model.generation_config).update(config)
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
