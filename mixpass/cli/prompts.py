"""Reads prompts from text, JSON, JSON Lines and CSV files."""

import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mixpass.cli.tables import Header, find_header, folded, looks_tab_delimited, read_table
from mixpass.cli.terminal import note
from mixpass.errors import RequestError

JSON_LINES, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
NOT_TEXT = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers", ".parquet", ".docx", ".rtf")
STANDARD_INPUT = Path("-")
JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*["{\]])')
PROMPT = "prompt"


class Prompt(NamedTuple):
    place: str  # for messages
    record: dict[str, Any]  # has "prompt" or "messages"


class Row(NamedTuple):
    place: str
    record: Any  # as the file has it, for the result; with a fault, whatever could be read
    call: dict[str, Any]  # the same with the prompt under "prompt" or "messages"; empty if it cannot be read
    fault: str | None = None


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path, encoding: str = "UTF-8", advice: str = "save it as UTF-8") -> str:
    raw = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except UnicodeError as error:
        raise RequestError(f"{name_of(path)} is not {encoding} text ({error}): {advice}") from None
    except LookupError:
        raise RequestError(f"{encoding!r} is not a text encoding, such as cp1252 or utf-16") from None
    if "\0" in text:
        raise RequestError(f"{name_of(path)} holds NUL characters, as UTF-16 text does: {advice}")
    return text.removeprefix("\ufeff")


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


def row_of(item: Any, place: str, column: str = PROMPT) -> Row:
    record = {column: item} if isinstance(item, str) else item
    call = dict(record) if isinstance(record, dict) else {}
    key = column if column in call else next((key for key in call if folded(key) == folded(column)), None)
    if column != PROMPT:
        if (given := call.pop(key or column, None)) is None:
            return Row(place, record, {}, f'the row has no "{column}"')
        call |= {PROMPT: None, "messages": given} if isinstance(given, list) else {PROMPT: given, "messages": None}
    elif key and key != PROMPT and call.get("messages") is None:
        call[PROMPT] = call.pop(key)
    prompt, chat = call.get(PROMPT), call.get("messages")
    if (prompt is None) == (chat is None):
        fault = 'the row must be an object with either "prompt" or "messages", or the key that --prompt-column names'
    elif not (isinstance(prompt, str) if chat is None else chat and isinstance(chat, list)):
        fault = '"prompt" must be text, and "messages" a list of objects with "role" and "content"'
    else:
        return Row(place, record, call)
    return Row(place, record, {}, fault)


def _json_rows(text: str, name: str, column: str) -> Iterator[Row]:
    """The rows of a JSON array, of a single object, or else of JSON Lines."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and "Extra data" not in str(error):
            raise RequestError(f"{name} opens a JSON array, but is not JSON: {error}") from None
        for line, place in lines_of(text, name):
            try:
                yield row_of(parse_json(line, "the row"), place, column)
            except RequestError as fault:
                yield Row(place, line, {}, str(fault))
    else:
        for number, item in enumerate(whole if isinstance(whole, list) else [whole], start=1):
            yield row_of(item, f"{name}, item {number}", column)


def _table_rows(text: str, name: str, header: Header, column: str) -> Iterator[Row]:
    try:
        names, records = read_table(text, header)
    except RequestError as error:
        raise RequestError(f"{name}, {error}") from None
    if sum(folded(each) == folded(column) for each in names) > 1:
        raise RequestError(f'{name} has two columns named "{column}"')
    if header.titles:
        note(f"the header of {name} is line {header.line}, so the text above it is left out")
    columns = [PROMPT if folded(each) == column == PROMPT else each for each in names]
    for line, cells in records:
        place = f"{name}, line {line}"
        if any(map(str.strip, cells[len(columns) :])):
            fault = f"the row has more cells than the header: quote a cell that has {header.delimiter!r}"
            yield Row(place, cells, {}, fault)
        elif folded(column) not in map(folded, record := dict(zip(columns, cells, strict=False))):
            yield Row(place, record, {}, f'the row ends before the column "{column}"')
        else:
            yield row_of(record, place, column)


def read_rows(path: Path, encoding: str | None = None, prompt_column: str | None = None) -> list[Row]:
    """The suffix says whether a file is JSON or a table. In any other file, its opening does."""
    name, suffix, column = name_of(path), path.suffix.lower(), prompt_column or PROMPT
    if suffix in NOT_TEXT:
        raise RequestError(f"{name} is not plain text: save it as CSV or JSON Lines")
    advice = "save it as UTF-8, or name its --encoding, such as cp1252 or utf-16"
    text = read_text(path, encoding or "UTF-8", advice)
    has_key = re.search(f'"({re.escape(column)}|messages)"\\s*:', text, re.IGNORECASE)  # as in rows.jsonl.txt
    if suffix in JSON_LINES or (JSON_OPENING.match(text) and (has_key or not suffix)):
        return list(_json_rows(text, name, column))
    is_table = suffix in TABLES or prompt_column is not None
    if header := find_header(text, column, may_be_prose=not is_table):
        return list(_table_rows(text, name, header, column))
    lines = lines_of(text, name)
    if lines and (is_table or looks_tab_delimited([line for line, _ in lines])):
        raise RequestError(
            f'{name} is a table with no column named "{column}", and its first line is {lines[0][0][:200]!r}. Name '
            'the column by --prompt-column, or add a header line: just "prompt", if each line is one'
        )
    return [row_of(line, place) for line, place in lines]


def read_prompts(path: Path, encoding: str | None = None, prompt_column: str | None = None) -> list[Prompt]:
    """As `read_rows`, but one bad row is an error."""
    rows = read_rows(path, encoding, prompt_column)
    for row in rows:
        if row.fault:
            raise RequestError(f"{row.place}: {row.fault}")
    return [Prompt(row.place, row.call) for row in rows]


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
