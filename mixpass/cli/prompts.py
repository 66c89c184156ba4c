"""Reads prompts and text from files, and turns a prompt into tokens."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from mixpass.errors import RequestError

JSON_LINES = (".jsonl", ".ndjson", ".json")


class Prompt(NamedTuple):
    place: str  # for messages
    record: dict[str, Any]  # has "prompt" or "messages"; the rest is copied to the result


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8"
        ) from None
    if "\0" in text:
        raise RequestError(f"{path} holds NUL characters, as UTF-16 text does: save it as UTF-8")
    return text


def _is_chat(messages: Any) -> bool:
    def is_message(message: Any) -> bool:
        return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))

    return isinstance(messages, list) and bool(messages) and all(map(is_message, messages))


def parse_json(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise RequestError(
            f"{place} is not JSON ({error.msg}, column {error.colno}): write one object a line"
        ) from None


def _record(line: str, place: str) -> dict[str, Any]:
    record = parse_json(line, place)
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        raise RequestError(f'{place} must be an object with either "prompt" or "messages"')
    if not (isinstance(record["prompt"], str) if "prompt" in record else _is_chat(record["messages"])):
        raise RequestError(
            f'{place}: "prompt" must be text, and "messages" a list of objects with "role" and "content"'
        )
    return record


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each with its place for messages."""
    # Not splitlines(), which also breaks at form feeds and Unicode separators inside a prompt.
    numbered = enumerate(read_text(path).split("\n"), start=1)
    return [(line, f"{path}, line {number}") for number, line in numbered if line.strip()]


def read_prompts(path: Path) -> list[Prompt]:
    is_json = path.suffix.lower() in JSON_LINES
    return [Prompt(place, _record(line, place) if is_json else {"prompt": line}) for line, place in read_lines(path)]


def token_ids(tokenizer: Any, record: dict[str, Any], raw: bool = False) -> list[int]:
    if "prompt" in record and not record["prompt"]:
        raise RequestError("the prompt is empty")
    if "messages" in record and (raw or not tokenizer.chat_template):
        raise RequestError('"messages" needs a chat template, which the tokenizer lacks or --raw turned off')
    try:
        if raw or not tokenizer.chat_template:
            return list(tokenizer(record["prompt"]).input_ids)
        messages = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
        # Kimi's tokenizer gives text unless it is asked for ids.
        return list(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=False)
        )
    except Exception as error:
        raise RequestError(f"the tokenizer rejects it: {error}") from error
