"""Reads prompts from text, JSON, JSON Lines and CSV files."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mixpass.errors import RequestError

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLES, DELIMITERS = (".csv", ".tsv"), ",;\t"
STANDARD_INPUT = Path("-")
JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*["{\]])')


class Row(NamedTuple):
    place: str  # for messages
    record: Any  # has "prompt" or "messages", and the rest is copied to the result; with a fault, what could be read
    fault: str | None = None


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path) -> str:
    raw = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{name_of(path)} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8"
        ) from None
    if "\0" in text:
        raise RequestError(f"{name_of(path)} holds NUL characters, as UTF-16 text does: save it as UTF-8")
    return text


def parse_json(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        why = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RequestError(f"{place} is not JSON ({why}): write one object a line") from None


def lines_of(text: str, name: str) -> list[tuple[str, str]]:
    """The lines that are not blank, each with its place for messages."""
    # Not splitlines(), which also breaks at form feeds and Unicode separators inside a prompt.
    return [(line, f"{name}, line {number}") for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def _row(item: Any, place: str) -> Row:
    record = {"prompt": item} if isinstance(item, str) else item
    if not isinstance(record, dict) or (record.get("prompt") is None) == (record.get("messages") is None):
        return Row(place, record, 'the row must be an object with either "prompt" or "messages"')
    chat = record.get("messages")
    if not (isinstance(record["prompt"], str) if chat is None else chat and isinstance(chat, list)):
        return Row(place, record, '"prompt" must be text, and "messages" a list of objects with "role" and "content"')
    return Row(place, record)


def _json_rows(text: str, name: str) -> Iterator[Row]:
    """The rows of a JSON array, of a single object, or else of JSON Lines."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and "Extra data" not in str(error):
            raise RequestError(f"{name} opens a JSON array, but is not JSON: {error}") from None
        for line, place in lines_of(text, name):
            try:
                yield _row(parse_json(line, "the row"), place)
            except RequestError as fault:
                yield Row(place, line, str(fault))
    else:
        for number, item in enumerate(whole if isinstance(whole, list) else [whole], start=1):
            yield _row(item, f"{name}, item {number}")


def _delimiter(header: str) -> str | None:
    """The delimiter that gives a table's first line a column named "prompt"."""
    for delimiter in DELIMITERS:
        if "prompt" in (names := [name.strip(' "').lower() for name in header.split(delimiter)]):
            return delimiter if len(names) > 1 else "\0"  # With one column, a comma is only text.
    return None


def _table_rows(text: str, name: str, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(sys.maxsize)
    spaced = f"{delimiter} " in text.lstrip().partition("\n")[0]  # Otherwise a leading space is part of its cell.
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
    columns: list[str] = []
    try:
        for cells in reader:
            place, line = f"{name}, line {line}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not columns:
                columns = ["prompt" if cell.strip().lower() == "prompt" else cell.strip() for cell in cells]
                if twice := [column for column in columns if column and columns.count(column) > 1]:
                    raise RequestError(f'{name} has two columns named "{twice[0]}"')
            elif any(cells[len(columns) :]):
                yield Row(place, cells, f"the row has more cells than the header: quote a cell that has {delimiter!r}")
            else:
                yield _row(dict(zip(columns, cells, strict=False)), place)
    except csv.Error as error:
        raise RequestError(f"{name}, line {line} is not CSV ({error}): look for a quote that is not doubled") from None


def read_rows(path: Path) -> list[Row]:
    """A file's suffix says what it holds. Standard input and pipes have none, so their opening does."""
    text, name, suffix = read_text(path), name_of(path), path.suffix.lower()
    first = text.lstrip().partition("\n")[0]
    if suffix in JSON_LINES or (not suffix and JSON_OPENING.match(text)):
        return list(_json_rows(text, name))
    if (suffix in TABLES or not suffix) and (delimiter := _delimiter(first)):
        return list(_table_rows(text, name, delimiter))
    if suffix in TABLES and first:
        lines = [line for line, _ in lines_of(text, name)]
        if any(map(_delimiter, lines)) or any(all(each in line for line in lines[:2]) for each in DELIMITERS):
            raise RequestError(f'{name} needs a column named "prompt" in its first line, which is {first[:200]!r}')
        print(f'mixpass: {name} has no column named "prompt", so each line is taken as a prompt', file=sys.stderr)
    return [Row(place, {"prompt": line}) for line, place in lines_of(text, name)]


def read_prompts(path: Path) -> list[Row]:
    """As `read_rows`, but one bad row is an error."""
    rows = read_rows(path)
    for row in rows:
        if row.fault:
            raise RequestError(f"{row.place}: {row.fault}")
    return rows


def token_ids(tokenizer: Any, record: dict[str, Any], raw: bool = False) -> list[int]:
    """A record's prompt as ids, for a program that submits it itself. A row's own settings are not read."""
    from mixpass.chat.params import blaming  # These are slow to import.
    from mixpass.chat.template import chat_ids
    from mixpass.cli.rows import RowChat, read_params

    params = read_params({key: record.get(key) for key in ("prompt", "messages")}, tokenizer, raw)
    with blaming(None, Exception):
        if isinstance(params, RowChat):
            return chat_ids(params, tokenizer)
        return list(tokenizer(record["prompt"]).input_ids)
