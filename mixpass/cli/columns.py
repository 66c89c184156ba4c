"""What a row's other keys set, in the spellings that people and spreadsheets give to names."""

from contextlib import suppress
from typing import Any

from mixpass.cli.cells import FIELDS, plain_number
from mixpass.cli.prompts import Row
from mixpass.cli.tables import folded
from mixpass.cli.terminal import note
from mixpass.errors import RequestError

SETTINGS = {*FIELDS, "system_prompt"}
# By a key's folded name, the setting that it is. "N" is as often a count of something else.
SYNONYMS = {name: name for name in SETTINGS - {"prompt", "messages", "n"}} | {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "system_message": "system_prompt",
}
# Keys that people expect to set something, but that are as often data or take other values, by the setting for it.
NEAR_MISSES = {
    "do_sample": "temperature",
    "enable_thinking": "chat_template_kwargs",
    "guided_json": "response_format",
    "instructions": "system_prompt",
    "json_schema": "response_format",
    "max_length": "max_tokens",
    "n": "n",
    "system": "system_prompt",
    "thinking": "chat_template_kwargs",
}
FOR_CHOICES = 'name it "num_return_sequences" for the number of choices'
FEW_ROWS, FEW_CHOICES = 4, 16  # Within both, rows that each ask for their own number are likelier than an excerpt.


def _numbers_the_rows(rows: list[Row]) -> bool:
    """Whether the key "n" counts up by one. One that only looks as if it had, before rows were sorted, is refused."""
    given = [row.record["n"] for row in rows if isinstance(row.record, dict) and "n" in row.record]
    numbers = []
    for each in given:
        with suppress(ValueError):
            numbers.append(int(plain_number("n", str(each))))
    distinct, in_cells = set(numbers), all(isinstance(each, str) for each in given)
    if len(distinct) < (2 if in_cells else 3):  # A program may well ask for 1 and 2.
        return False
    counting = list(range(min(numbers), min(numbers) + len(numbers)))
    from_the_start = counting[0] <= 1 and sorted(numbers) == counting
    if not from_the_start and len(distinct) <= FEW_ROWS and max(distinct) <= FEW_CHOICES:
        return False
    if numbers != counting and len(distinct) > max(2, len(rows) / 2):
        raise RequestError(f'"n" differs in most rows: name it "id" if it numbers them, or {FOR_CHOICES}')
    return numbers == counting


def with_settings_named(rows: list[Row]) -> list[Row]:
    """Gives each `call` the settings' own names, and says once how each other spelling is read."""
    keys = dict.fromkeys(key for row in rows for key in row.call)
    names = {key: key if key in SETTINGS else SYNONYMS.get(folded(key)) for key in keys}
    if _numbers_the_rows(rows):
        names["n"] = None
        note(f'"n" numbers the rows, so it is only copied to the results: {FOR_CHOICES}')
    for key, name in names.items():
        if name and name != key:
            note(f'"{key}" is read as the setting "{name}". Rename it if it is only to be copied to the results')
        elif key not in SETTINGS and (name := NEAR_MISSES.get(folded(key))):
            note(f'"{key}" is only copied to the results. The setting is named "{name}"')

    def renamed(row: Row) -> Row:
        call: dict[str, Any] = {}
        for key, value in row.call.items():
            if (name := names[key]) and value not in (None, "", {}):
                if name in call and call[name] != value:
                    return row._replace(fault=f'"{key}" and another key both set "{name}": keep one of them')
                call[name] = value
        return row._replace(call=call)

    return list(map(renamed, rows))
