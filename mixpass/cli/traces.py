"""Reads the arrivals of `mixpass bench --trace`."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mixpass.bench.workload import Arrival
from mixpass.cli.prompts import lines_of, name_of, parse_json, read_text
from mixpass.errors import RequestError

EXAMPLE = '{"time": 0.5, "prompt_tokens": 512, "new_tokens": 64}'


def _is_whole(value: Any, least: int) -> bool:
    return type(value) in (int, float) and value >= least and value % 1 == 0  # pandas writes 64 as 64.0


def _count(record: dict[str, Any], key: str, place: str) -> int:
    if not _is_whole(record.get(key), 1):
        raise RequestError(f'{place}: "{key}" must be a whole number of at least 1, as in {EXAMPLE}')
    return int(record[key])


def _prompt(record: dict[str, Any], place: str, tokenize: Callable[[str], list[int]]) -> int | list[int]:
    if (prompt := record.get("prompt")) is None:
        return _count(record, "prompt_tokens", place)
    if record.get("prompt_tokens") is not None:
        raise RequestError(f'{place} has both "prompt" and "prompt_tokens": give one')
    if isinstance(prompt, str) and (half := re.search(r"[\ud800-\udfff]", prompt)):
        raise RequestError(f'{place}: "prompt" holds {half[0]!a}, half of a character that was cut in two: remove it')
    ids = tokenize(prompt) if isinstance(prompt, str) and prompt else prompt
    if not (isinstance(ids, list) and ids and all(_is_whole(token, 0) for token in ids)):
        raise RequestError(f'{place}: "prompt" must be text or a list of token ids, and not empty')
    return list(map(int, ids))


def read_trace(path: Path, tokenize: Callable[[str], list[int]]) -> list[Arrival]:
    """The arrivals in a file. Times count from the earliest one, so a log's own timestamps will do."""
    arrivals = []
    for line, place in lines_of(read_text(path), name_of(path)):
        record = parse_json(line, place)
        time = record.get("time") if isinstance(record, dict) else None
        if isinstance(time, bool) or not isinstance(time, int | float) or not math.isfinite(time):
            raise RequestError(f'{place} must be an object with a "time" in seconds, such as {EXAMPLE}')
        arrivals.append(Arrival(time, _prompt(record, place, tokenize), _count(record, "new_tokens", place)))
    if not arrivals:
        raise RequestError(f"{path} holds no request")
    first = min(arrival.time for arrival in arrivals)
    return [arrival._replace(time=arrival.time - first) for arrival in arrivals]
