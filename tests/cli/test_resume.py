"""`mixpass generate --resume` loses no finished row, and never mixes two jobs."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest

from mixpass.cli import job, main
from mixpass.cli.arguments import parse
from tests.cli.support import JOB, answer, stored, write

PROMPTS = ["one", "two", "thrée"]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]


def decoded_tokens(stats):
    return stats.decode_tokens - stats.draft_tokens + stats.accepted_draft_tokens


@pytest.fixture
def refusal(command, capsys):
    def refused(*flags):
        before = Path("out.jsonl").read_bytes(), Path("in.jsonl").read_bytes()
        capsys.readouterr()
        assert command(*JOB, *flags) == 2
        assert (Path("out.jsonl").read_bytes(), Path("in.jsonl").read_bytes()) == before
        return capsys.readouterr().err

    return refused


def test_a_job_resumes_from_wherever_it_was_cut(command, shared_engine):
    write(ROWS)
    assert command(*JOB, "--resume") == 0
    whole, line_end = Path("out.jsonl").read_bytes(), Path("out.jsonl").read_bytes().index(b"\n")
    earlier = json.dumps({"index": 1, "input": {"prompt": "two"}, "finish_reason": "length", "text": answer("two")})
    cuts = [(whole[:3], 3), (whole[: line_end + 30] + bytes(9), 2), (whole[:line_end], 2), (whole[:-9], 1), (whole, 0)]
    for left, missing in [*cuts, (f"{earlier}\r\n".encode(), 2)]:
        Path("out.jsonl").write_bytes(left)
        decoded = decoded_tokens(shared_engine.stats)
        assert command(*JOB, "--resume") == 0
        assert [each["text"] for each in stored()] == list(map(answer, PROMPTS))
        assert decoded_tokens(shared_engine.stats) - decoded == 5 * missing


def test_ctrl_c_says_how_to_go_on_and_other_files_are_refused(command, refusal, shared_engine, monkeypatch, capsys):
    def step(real=shared_engine.step):
        if Path("out.jsonl").read_text():
            raise KeyboardInterrupt
        return real()

    write(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(shared_engine, "step", step)
        assert command(*JOB) == 130
    assert f"{len(stored())} of 3 rows are done. They are in out.jsonl: run the same" in capsys.readouterr().err
    assert "add --resume" in refusal()
    Path("link").symlink_to("in.jsonl")
    assert "is the input file" in refusal("--resume", "--output", "link")
    with open("out.jsonl") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job is still" in refusal("--resume")
    write(ROWS[::-1])
    assert "another input than in.jsonl, line 1" in refusal("--resume")
    Path("out.jsonl").write_text('{"index": 0, "prompt": "whole, but with no line end"}')
    assert "line 1 is not a result" in refusal("--resume")


def test_a_failed_row_runs_again_and_its_line_goes_atomically(command, refusal, shared_engine, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    Path("out.jsonl").symlink_to("real.jsonl")
    write([ROWS[0], {"prompt": "two", "max_tokens": "six"}])
    assert [command(*JOB, "--resume") for _ in range(2)] == [1, 1]
    assert ["error" in each for each in stored()] == [False, True]
    Path("real.jsonl").chmod(0o600)
    write(ROWS)
    for name in "os.fsync", "pathlib.Path.replace":
        with monkeypatch.context() as patch:
            patch.setattr(name, fail)
            assert "disk is full" in refusal("--resume") and not list(Path().glob(".*.tmp"))
    decoded = decoded_tokens(shared_engine.stats)
    assert command(*JOB, "--resume") == 0
    assert [each["text"] for each in stored()] == list(map(answer, PROMPTS))
    assert decoded_tokens(shared_engine.stats) - decoded == 5 * 2
    assert Path("out.jsonl").is_symlink() and Path("real.jsonl").stat().st_mode & 0o777 == 0o600


def test_another_model_or_other_flags_are_refused_by_name(command, refusal, capsys, tmp_path):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    files = {"model.safetensors.index.json": json.dumps(index), "1.safetensors": "a", "2.safetensors": "b"}
    for name, text in (files | {"generation_config.json": "{}"}).items():
        Path(name).write_text(text)
    write(ROWS)
    assert command("generate", "--file", "in.jsonl") == 0
    Path("out.jsonl").write_text(capsys.readouterr().out)
    named = refusal("--resume", "--max-new-tokens", "2", "--kv-cache-dtype", "auto")
    assert '--max-new-tokens (then 6, now 2), --kv-cache-dtype (then the default, now "auto")' in named
    for file, part in {
        "2.safetensors": "model weights",
        "generation_config.json": "model config",
        "tokenizer.json": "tokenizer",
        "chat_template.jinja": "chat template",
    }.items():
        Path(file).write_bytes((before := Path(file).read_bytes()) + b" ")
        assert f"differs in: {part}." in refusal("--resume")
        Path(file).write_bytes(before)
    moved = shutil.copytree(tmp_path, tmp_path / "moved")
    free = ["--max-running-requests", "1", "--no-prompt-lookup", "--kv-cache-dtype", "fp8", "--device", "cpu"]
    assert main([JOB[0], str(moved), *JOB[1:], "--max-new-tokens", "6", "--resume", *free]) == 0


def test_a_flag_is_part_of_a_job_unless_it_is_exempt():
    arguments = parse(["generate", "M", "--json-schema", "file", "--no-thinking", "--seed", "0"])
    arguments.added_later = "x"
    flags = job.flags_of(arguments, {"json_schema": {"const": 1}})
    assert flags == {"--seed": 0, "--json-schema": {"const": 1}, "--thinking": False, "--added-later": "x"}


def test_no_file_is_hashed_for_results_on_a_terminal(command, capsys, monkeypatch):
    write(ROWS[:2])
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert command("generate", "--file", "in.jsonl") == 0
    assert ["job" in json.loads(line) for line in capsys.readouterr().out.splitlines()] == [False, False]
