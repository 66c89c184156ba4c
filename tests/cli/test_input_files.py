"""A file as people save it gives the clean file's rows, or a message that names the cause."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from mixpass.cli.columns import with_settings_named
from mixpass.cli.prompts import read_prompts, read_rows
from mixpass.cli.rows import read_params
from mixpass.errors import RequestError

TWO = [{"prompt": 'a, "b"\nc', "id": "1"}, {"prompt": "é", "id": "2"}]


@pytest.fixture
def save(tmp_path):
    def saved(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return saved


def settings(path, name):
    rows = with_settings_named(read_rows(path))
    return [getattr(read_params(row.call, SimpleNamespace(chat_template="t"), raw=False), name) for row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(TWO, indent=2)),
        ("a.jsonl", json.dumps(TWO)),
        ("a.jsonl.txt", "\r\n\r\n".join(map(json.dumps, TWO))),
        ("a.csv", '\ufeffid,prompt\r\n1,"a, ""b""\r\nc"\r\n,\r\n2,é\r\n'),
        ("a.CSV", '"Prompt";id\n"a, ""b""\nc";1\né;2;\n'),
        ("a.csv", 'id, prompt\n1, "a, ""b""\nc"\n2, é'),
        ("a.tsv", 'prompt\tid\n"a, ""b""\nc"\t1\né\t2'),
        ("a.txt", 'id\tprompt\r\n1\t"a, ""b""\nc"\r\n2\té\r\n'),
        ("a.txt", 'My prompts, 2024\t\n\t\nid\tprompt\n1\t"a, ""b""\nc"\n2\té'),
        ("a.csv", '"A title\nof two lines",\nby me\n\nid,prompt\n1,"a, ""b""\nc"\n2,é'),
        ("a.csv", 'sep=,\r\nid,prompt\r\n1,"a, ""b""\nc"\r\n2,é'),
        ("a.csv", 'sep=^\nid^prompt\n1^"a, ""b""\nc"\n2^é'),
        ("a.csv", 'id,prompt\n1,"a, ""b""\nc"\n\ufeffid,prompt\n2,é'),
    ],
)
def test_files_as_people_have_them(save, monkeypatch, name, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    for path in save(text, name), Path("-"), save(text, "63"):  # as a shell names a pipe
        assert [(row.record, row.fault) for row in read_rows(path)] == [(record, None) for record in TWO]


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "\ufeffa\r\n\r\nb\u2028c\r \rd", ["a", "b\u2028c", "d"]),
        ("a", "[INST] a\n{b}", ["[INST] a", "{b}"]),
        ("a.txt", "Be quick, prompt, and polite", ["Be quick, prompt, and polite"]),
        ("a.txt", "quick\nprompt\n\tpolite", ["quick", "prompt", "\tpolite"]),
        ("a.txt", "Translate:\tHello\ndef f():\treturn", ["Translate:\tHello", "def f():\treturn"]),
        ("a.txt", '{"a": 1}', ['{"a": 1}']),
        ("a.csv", "prompt\na, b\n" + "c" * 200_000, ["a, b", "c" * 200_000]),
        ("a.txt", 'Prompt\n"a ""b"""', ['a "b"']),
        ("a.jsonl", '{"Prompt": "a"}\n"b"', ["a", "b"]),
    ],
    ids=range(9),
)
def test_text_stays_text(save, name, text, prompts):
    assert [record["prompt"] for _, record in read_prompts(save(text, name))] == prompts


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_named_and_never_guessed(save, encoding):
    path = save("id\tprompt\r\n1\té€".encode(encoding), "a.txt")
    assert read_prompts(path, encoding)[0].record == {"id": "1", "prompt": "é€"}
    with pytest.raises(RequestError, match="--encoding"):
        read_prompts(path)
    with pytest.raises(RequestError, match="'ansii' is not a text encoding"):
        read_prompts(path, "ansii")


def test_the_prompts_may_be_in_another_column(save):
    (row,) = read_rows(save('prompt,"Text, German"\na,b'), prompt_column="text, german")
    assert (row.record, row.call["prompt"]) == ({"prompt": "a", "Text, German": "b"}, "b")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "question,id\na,1", "--prompt-column"),
        ("a.csv", "question\na", "--prompt-column"),
        ("a.txt", "topic\tquestion\nart\ta", "--prompt-column"),
        ("a.txt", "1\tWho?\n2\tWhy?", "--prompt-column"),
        ("a.csv", 'title\nprompt,id\na,1\n"b,2\nc,3', "a.csv, line 4 is not CSV"),
        ("a.csv", "sep=,\nprompt,id\nc,2\na,b,1", "line 4: the row has more cells"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", "id,prompt\n1", "line 2: the row ends before"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("a.jsonl", '"a"\n{"prompt": ', "line 2: the row is not JSON"),
        ("a.jsonl", '{"text": "a"}', 'either "prompt" or "messages"'),
        ("a.jsonl", '{"prompt": 3}', "must be text"),
    ],
)
def test_unreadable_files_name_the_cause(save, name, text, cause):
    with pytest.raises(RequestError, match=cause):
        read_prompts(save(text, name))


@pytest.mark.parametrize(
    ("column", "name", "cells"),
    [
        ("Temperature", "temperature", {"0,7": 0.7, " ,5 ": 0.5, "1,000": 1, "1.000": 1, " ": None}),
        ("MAX TOKENS", "max_tokens", {"64,0": 64, "64.00": 64, "1.024": 1024, "1,024.00": 1024, "1\xa0000": 1000}),
        ("seed", "seed", {"1,000,000": 10**6, "\u22123": -3, "0.000": 0, "6,4E+01": 64, "\uff17": 7}),
        ("stop", "stop", {"0,7": ["0,7"], " ": [" "]}),
    ],
)
def test_numbers_as_spreadsheets_write_them(save, column, name, cells):
    assert settings(save(f"prompt;{column}" + "".join(f"\na;{cell}" for cell in cells)), name) == list(cells.values())


@pytest.mark.parametrize("cell", ["1.000", "1,000"])
def test_a_number_with_two_readings_is_refused(save, cell):
    with pytest.raises(RequestError, match=f'max_tokens: "{cell}" may mean 1 or 1000'):
        settings(save(f"prompt;max_tokens\na;{cell}"), "max_tokens")


def test_a_column_that_numbers_the_rows_asks_for_no_choices(save):
    def choices(*numbers, column="n"):
        return settings(save(f"{column},prompt" + "".join(f"\n{number},a" for number in numbers)), "n")

    assert choices(1, 2) == [1, 1] and choices(0, 1, 2) == choices(200, 201, 202) == [1, 1, 1]
    assert choices(4, 4, 2, "") == [4, 4, 2, 1] and choices(1, 2, column="num_return_sequences") == [1, 2]
    assert choices(2, 3) == [2, 3] and choices(4, 2, 8) == [4, 2, 8]
    for sorted_or_filtered in (3, 1, 2), (3, 1, 70), (1, 2, 4, 5, 7):
        with pytest.raises(RequestError, match='name it "id"'):
            choices(*sorted_or_filtered)
