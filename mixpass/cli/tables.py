"""Finds the header of a table as a spreadsheet or a person saved it, and reads its rows."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from mixpass.errors import RequestError

DELIMITERS = "\t,;|"
ONE_COLUMN = "\0"  # a delimiter that no text holds, so that a comma in a table of one column is only text
MOST_TITLE_ROWS = 10
SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel's hint
COLUMN_NAME = re.compile(r"\s*([\w#%()/-]+( [\w#%()/-]+){0,2})?\s*")  # a few words, and no sentence


class Record(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]


class Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # Without a space after the header's delimiters, a leading space is part of its cell.
    titles: int  # the rows above it that hold text


def folded(name: str) -> str:
    """A column's name without the case and spacing that people vary: "Max Tokens" is max_tokens."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _records(text: str, first: int, delimiter: str, spaced: bool, strict: bool) -> Iterator[Record]:
    """The records that are not blank, from line `first` on."""
    csv.field_size_limit(sys.maxsize)
    lines, line = itertools.islice(io.StringIO(text), first - 1, None), first
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line = first + reader.line_num
    except csv.Error as error:
        raise RequestError(f"line {line} is not CSV ({error}): look for a quote that is not doubled") from None


def find_header(text: str, column: str, may_be_prose: bool) -> Header | None:
    """The first row that names `column`. In text that may be prose, that row must also look like a header."""
    hint = SEPARATOR_LINE.match(text)
    first, found = 1 + hint[0].count("\n") if hint else 1, []
    for delimiter in dict.fromkeys((hint[1] if hint else "") + DELIMITERS):
        top = list(itertools.islice(_records(text, first, delimiter, True, False), MOST_TITLE_ROWS + 2))
        for titles, (line, cells) in enumerate(top[: MOST_TITLE_ROWS + 1]):
            if folded(column) not in map(folded, cells):
                continue
            spaced = f"{delimiter} " in text.split("\n", line)[line - 1]
            if may_be_prose and not hint and (titles or spaced):
                has_rows = any(len(below.cells) == len(cells) > 1 for below in top[titles + 1 :])
                if not has_rows or (titles and spaced and delimiter != "\t"):
                    continue
            found.append(Header(line, delimiter if len(cells) > 1 else ONE_COLUMN, spaced, titles))
    return min(found, key=lambda header: (header.line, header.delimiter == ONE_COLUMN), default=None)


def looks_tab_delimited(lines: list[str]) -> bool:
    """Whether text with no known header is a table all the same. Prompts may hold tabs too, so it takes two signs."""
    rows = [line.lstrip().split("\t") for line in lines]
    if len(rows) < 2 or len(rows[0]) < 2 or len(set(map(len, rows))) > 1:
        return False
    has_numbers = any(all(cell.strip().isdecimal() for cell in column) for column in zip(*rows[1:], strict=True))
    return has_numbers or all(map(COLUMN_NAME.fullmatch, rows[0]))


def read_table(text: str, header: Header) -> tuple[list[str], list[Record]]:
    """The columns' names, and the rows. Where files were joined, the header that each one brought is left out."""
    (_, names), *rows = _records(text, header.line, header.delimiter, header.spaced, strict=True)
    columns = [name.strip() for name in names]
    if twice := [column for column in columns if column and columns.count(column) > 1]:
        raise RequestError(f'line {header.line} has two columns named "{twice[0]}"')
    return columns, [row for row in rows if len(names) == 1 or [row.cells[0].lstrip("\ufeff"), *row.cells[1:]] != names]
