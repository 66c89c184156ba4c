"""Puts a chat's messages in the form and the order in which its template reads them rightly."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mixpass.chat.params import FieldError
from mixpass.hf.tool_formats import ToolFormat

Chat = list[dict[str, Any]]
NO_RESULT = "(no result)"


def parse_arguments(chat: Chat) -> None:
    """For a template that takes the arguments of earlier calls as objects."""
    for number, message in enumerate(chat):
        for place, call in enumerate(message.get("tool_calls", ())):
            function = call["function"]
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
            if not isinstance(function["arguments"], dict):
                param = f"messages[{number}].tool_calls[{place}].function.arguments"
                raise FieldError("it must hold a JSON object", param)


def with_results_after_calls(chat: Chat, calling: ToolFormat) -> Chat:
    """Most templates print no ids, so the model knows a result only by its place. An id is changed if it must be."""
    results: dict[int, list[Any]] = {}  # by the place of the calling message, one for each call
    awaited: dict[str, list[tuple[int, int]]] = {}  # the calls of each id, since a client may repeat one
    placed: set[int] = set()
    strays: list[tuple[int, int]] = []
    caller = None
    for at, message in enumerate(chat):
        if calls := message.get("tool_calls"):
            caller, results[at] = at, [None] * len(calls)
            for place, call in reversed(list(enumerate(calls))):
                awaited.setdefault(call.get("id", ""), []).append((at, place))
        elif message["role"] == "tool" and message.get("tool_call_id") and awaited.get(message["tool_call_id"]):
            asker, place = awaited[message["tool_call_id"]].pop()
            results[asker][place] = message
            placed.add(at)
        elif message["role"] == "tool" and caller is not None:
            strays.append((caller, at))
    for asker, at in strays:  # With no id that a call has, a result answers the first call that is left.
        if None in results[asker]:
            results[asker][results[asker].index(None)] = chat[at]
            placed.add(at)
    ordered, count = [], 0
    for at, message in enumerate(chat):
        ordered += [] if at in placed else [message]
        answered = max((place for place, result in enumerate(results.get(at, ())) if result), default=-1)
        for place, call in enumerate(message.get("tool_calls", ())):
            result = results[at][place] or {"role": "tool", "content": NO_RESULT, "tool_call_id": call.get("id", "")}
            if not re.fullmatch(calling.id_pattern, call.get("id", "")):
                call["id"] = result["tool_call_id"] = calling.id_of(call["function"]["name"], count, f"{count:09}")
            ordered += [result] if place <= answered else []
            count += 1
    return ordered


def with_system_messages_shown(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """Some templates drop or refuse a system message, or any but the first. Then it joins a neighbour, in its place."""
    places = [at for at, message in enumerate(chat) if message["role"] == "system"]
    tags = [message | {"content": f"trial{at}text"} for at, message in enumerate(chat)]
    opening = next((at for at, message in enumerate(chat) if message["role"] != "system"), len(chat))
    for kept in (None, opening, 0) if places else ():
        with suppress(Exception):  # A template raises what it likes.
            if set(places) <= set(map(int, re.findall(r"trial(\d+)text", render(_folded(tags, kept))))):
                return _folded(chat, kept)
    return chat


def _folded(chat: Chat, kept: int | None) -> Chat:
    """The first `kept` messages become one system message, and each later system message part of a user's turn."""
    if kept is None:
        return chat
    folded: Chat = []
    after_system = False
    for at, message in enumerate(chat):
        is_system = message["role"] == "system"
        role = "user" if is_system and at >= kept else message["role"]
        if folded and folded[-1]["role"] == role and (is_system or after_system):
            folded[-1] = message | folded[-1] | {"content": folded[-1]["content"] + "\n\n" + message["content"]}
        else:
            folded.append(message | {"role": role})
        after_system = is_system
    return folded
