"""A tool call's arguments: JSON whose numbers keep their digits, and the types of values that are written bare."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Types = frozenset[str] | None  # None where the schema does not say
STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
NUMBERS = frozenset({"integer", "number"})
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class Number:
    digits: str  # as the model wrote them: a float would round them


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# Not strict, since a model may put a raw line break in a string.
DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=_refuse_constant, strict=False)


def as_json(value: Any) -> str:
    if isinstance(value, Number):
        return value.digits
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    # Half of a surrogate pair stays an escape, since UTF-8 cannot hold it.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def bare_value(text: str, types: Types) -> Any:
    """The value that this text stands for, where a string is written as it is and all else as JSON."""
    may_be_string = types is None or "string" in types
    with suppress(ValueError, RecursionError):
        value = DECODER.decode(text)
        fits = not isinstance(value, str) and text == text.strip() and (types is None or _type_of(value) in types)
        return value if fits or not may_be_string else text
    if types and not may_be_string:  # Models lapse into Python: True, None, ['a'].
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if _type_of(value := DECODER.decode(as_json(ast.literal_eval(text.strip())))) in types:
                return value
    return text


def _type_of(value: Any) -> str:
    if isinstance(value, Number):
        return "integer" if value.digits.lstrip("-").isdigit() else "number"
    return TYPE_NAMES.get(type(value), "null")


def argument_types(parameters: Schema, key: str, text: str | None = None) -> Types:
    """The types that a tool's schema allows for one argument. `text` settles an enum that mixes them."""

    def of_value(schema: Schema) -> Types:
        named, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            types = {"string"} if text is not None and text in values else set(map(_type_of, values))
        elif isinstance(named, str | list):
            types = {named} if isinstance(named, str) else set(map(str, named))
        elif schema.keys() & STRING_KEYWORDS:
            types = {"string"}
        else:
            return None
        return frozenset(types | (NUMBERS if "number" in types else set()))

    def of_argument(schema: Schema) -> Types:
        listed = schema.get("properties")
        if isinstance(listed, dict) and key in listed:
            return value_types(listed[key])
        patterned = schema.get("patternProperties")  # Which pattern fits is not worked out: it may take for ever.
        others = [*(patterned.values() if isinstance(patterned, dict) else ()), schema.get("additionalProperties")]
        return _union(list(map(value_types, others)))

    value_types = _following(parameters, of_value)
    try:
        return _following(parameters, of_argument)(parameters)
    except RecursionError:
        return None


def argument_names(parameters: Schema) -> frozenset[str]:
    """The keys that the schema lists, in any of its parts."""
    names: set[str] = set()

    def note(schema: Schema) -> None:
        names.update(listed if isinstance(listed := schema.get("properties"), dict) else ())

    with suppress(RecursionError):
        _following(parameters, note)(parameters)
    return frozenset(names)


def _following(root: Schema, own_types: Callable[[Schema], Types]) -> Callable[[Any], Types]:
    """Extends `own_types`, which reads one schema, through `$ref`, `allOf`, `anyOf` and `oneOf`."""
    seen: dict[int, Types] = {}

    def types(schema: Any) -> Types:
        if not isinstance(schema, dict):
            return None
        if id(schema) not in seen:
            seen[id(schema)] = None  # for a reference that leads back here
            every, *options = (
                list(map(types, parts)) if isinstance(parts := schema.get(key), list) else []
                for key in ("allOf", "anyOf", "oneOf")
            )
            every += [own_types(schema), types(_target(root, schema.get("$ref"))), *map(_union, options)]
            if stated := [each for each in every if each is not None]:
                nullable = {"null"} if schema.get("nullable") else set()
                seen[id(schema)] = frozenset.intersection(*stated) | nullable
        return seen[id(schema)]

    return types


def _union(options: list[Types]) -> Types:
    stated = [each for each in options if each is not None]
    return frozenset().union(*stated) if stated else None


def _target(root: Schema, reference: Any) -> Any:
    """What a `$ref` names within the same schema: by a JSON pointer, or by a definition's `$id` or `$anchor`."""
    if not isinstance(reference, str):
        return None
    address, _, pointer = unquote(reference).partition("#")
    if address not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
        tables = (table for key in ("$defs", "definitions") if isinstance(table := root.get(key), dict))
        defined = (each for table in tables for each in table.values() if isinstance(each, dict))
        return next((each for each in defined if reference in (each.get("$id"), f"#{each.get('$anchor')}")), None)
    target: Any = root
    try:
        for step in pointer.split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
