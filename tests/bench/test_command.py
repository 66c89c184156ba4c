import json
import re
from pathlib import Path

import pytest

from mixpass.bench import Arrival
from mixpass.cli import bench as command
from mixpass.cli import main
from mixpass.cli.arguments import parse
from mixpass.cli.traces import read_trace
from mixpass.errors import RequestError
from tests import oracle

LINE = '{"time": 0, "prompt_tokens": 3, "new_tokens": 2}'


def test_a_comparison_on_a_model_with_no_tokenizer(tmp_path, capsys):
    oracle.one_layer().save_pretrained(folder := tmp_path / "$^$")  # which matplotlib would take for a formula
    load = "--requests 8 --concurrency 3 --prompt-tokens 9-20 --new-tokens 6 --steady --batch-max-tokens 12"
    how = "--compare split-decode-attn=on,off --compiler eager --backend reference --device cpu"
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["bench", str(folder), *load.split(), *how.split(), *files]) == 0
    on, off = json.loads((tmp_path / "out.json").read_text())["results"].values()
    assert (on["options"]["split_decode_attn"], off["options"]["split_decode_attn"]) == (True, False)
    ours, theirs = (each["runs"][0]["counters"] for each in (on, off))
    assert ours["mixed_steps"] == theirs["mixed_steps"] > 0
    assert ours["dequantized_tokens"] < theirs["dequantized_tokens"]
    speeds = [each["metrics"]["tokens_per_second"] for each in (on, off)]
    printed = next(line for line in capsys.readouterr().out.splitlines() if "tokens/s" in line).split()
    assert printed[4::2] == [f"{speeds[0]:,.1f}", f"{speeds[1]:,.1f}", f"{speeds[0] / speeds[1]:.3f}"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--compare split=on,off", "not one of the options"),
        ("--compare split_decode_attn=on,maybe", "on or off"),
        ("--compare page_size=16", "two or more"),
        ("--compare page_size=16,none", "whole number"),
        ("--compare kv_cache_dtype=fp8,int4", "int4"),
        ("--compare page_size=16,32 --page-size 8", "second time"),
        ("--prompt-tokens 9-3", "backwards"),
        ("--rate nan", "not above 0"),
        ("--trace t.jsonl --rate 2", "--rate"),
        ("--trace t.jsonl --json ./t.jsonl", "different files"),
        ("--json nowhere/out.json", "nowhere/out.json"),
        ("--plot out.pgn", ".png"),
        ("--json t.jsonl --plot out.png", "cannot load"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read_and_no_file_changes(
    tmp_path, monkeypatch, capsys, words, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jsonl").write_text(LINE)
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["bench", str(tmp_path), *words.split()]))
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [LINE]


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert main(["bench", str(tmp_path), "--plot", str(tmp_path / "out.png")]) == 2
    assert "mixpass[plot]" in capsys.readouterr().err


def test_a_trace_as_people_save_it(tmp_path):
    records = [
        {"time": 1700000002.5, "prompt": "hi", "new_tokens": 1, "user": "x"},
        {"time": 1700000000, "prompt_tokens": 3.0, "prompt": None, "new_tokens": 2},
        {"time": 1700000001, "prompt": [0, 7], "new_tokens": 3},
    ]
    (path := tmp_path / "trace").write_bytes("\r\n\r\n".join(map(json.dumps, records)).encode("utf-8-sig"))
    arrivals = read_trace(path, lambda text: list(text.encode()))
    assert arrivals == [Arrival(2.5, [104, 105], 1), Arrival(0, 3, 2), Arrival(1, [0, 7], 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("time,prompt_tokens", "is not JSON"),
        ("[0, 3, 2]", "must be an object"),
        (LINE.replace("0", "NaN"), '"time"'),
        (LINE.replace("0", '"12:00"'), '"time"'),
        (LINE.replace("3", "0"), '"prompt_tokens"'),
        (LINE.replace("2", "true"), '"new_tokens"'),
        (LINE.replace("{", '{"prompt": [1], '), "both"),
        ('{"time": 0, "prompt": [1.5], "new_tokens": 2}', "token ids"),
        ('{"time": 0, "prompt": "", "new_tokens": 2}', "not empty"),
        ('{"time": 0, "prompt": "a\\ud83d", "new_tokens": 2}', "ud83d', half of a character"),
    ],
)
def test_a_bad_line_of_a_trace_is_named(tmp_path, line, message):
    (path := tmp_path / "trace").write_text(f"{LINE}\n\n{line}\n")
    with pytest.raises(RequestError, match=f"line 3.*{message}"):
        read_trace(path, list)


def test_the_documented_comparisons_are_those_of_the_script():
    root = Path(__file__).parents[2]
    commands = (root / "benchmarks/techniques.sh").read_text().split("set -x")[1].strip().split("\n\n")
    manual = (root / "docs/bench.md").read_text().split("## The three techniques")[1]
    assert commands == re.findall(r"```sh\n(.*?)\n```", manual, re.DOTALL)
    benches = [words for each in commands if (words := each.replace("\\", "").split())[0] == "mixpass"]
    parsed = [parse(words[1:]) for words in benches]
    assert len(parsed) == 5 and all(read_trace(root / each.trace, list) for each in parsed if each.trace)
