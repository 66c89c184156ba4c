"""Schemas and literal texts as expressions of Lark, the language in which llguidance takes a grammar."""

import functools
import json
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from mixpass.errors import RequestError
from mixpass.runtime.settings import check_limit

JSON_WHITESPACE = r"[ \t\r\n]{1,20}"  # bounded, or a weak model could pad for ever
MOST_KEYS, MOST_OPTIONAL_KEYS = 5000, 1000  # in a schema; in one object, whose compiling takes their square
ALTERNATIVES = {"$ref", "anyOf"}
PARTLY_ENFORCED = {"pattern", "patternProperties", "multipleOf"}  # no lookarounds or backreferences; few digits
BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}  # Their keys are names, not keywords.
OPEN_ENDED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def json_rule(schema: Any, lenient: bool = False) -> str:
    """`lenient` overlooks keywords that cannot be enforced, instead of refusing."""
    try:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        if not isinstance(schema, dict):
            raise TypeError(f"it is a {type(schema).__name__}")
        _check_keys(parts := list(_subschemas(schema)))
        if lenient:
            _drop_unenforceable(schema)
        _close_objects(parts)
        options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
        return "%json " + json.dumps(schema | {"x-guidance": options}, allow_nan=False, separators=(",", ":"))
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a schema must be a JSON object, its text, or a pydantic model: {error}") from None


def _check_keys(parts: list[dict[str, Any]]) -> None:
    keys = [(len(part["properties"]), part.get("required")) for part in parts if "properties" in part]
    check_limit(sum(count for count, _ in keys), MOST_KEYS, "the number of properties in the schema")
    optional = max((count - len(required or ()) for count, required in keys), default=0)
    check_limit(optional, MOST_OPTIONAL_KEYS, "the number of optional properties in one object")


def _drop_unenforceable(value: Any, has_keywords: bool = True) -> None:
    """llguidance's lenient mode overlooks a keyword that it lacks, but not one whose value is beyond it."""
    if isinstance(value, list):
        for each in value:
            _drop_unenforceable(each)
    for key, each in list(value.items()) if isinstance(value, dict) else ():
        if has_keywords and key in PARTLY_ENFORCED and not _compiles(key, each):
            del value[key]
            if key == "patternProperties":  # The keys that it allowed must stay allowed.
                value["additionalProperties"] = True
        elif not (has_keywords and key in ("const", "enum")):
            _drop_unenforceable(each, not (has_keywords and key in BY_NAME))


def _compiles(keyword: str, value: Any) -> bool:
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {"type": "null"} for pattern in value}  # Its schemas may refer to others.
    return _is_valid(f"start: %json {json.dumps({keyword: value})}")


@functools.lru_cache(256)
def _is_valid(grammar: str) -> bool:
    if find_spec("llguidance") is None:  # The request is refused for that, later.
        return True
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(grammar)


def _close_objects(parts: list[dict[str, Any]]) -> None:
    """JSON Schema allows keys that it does not list, and a weak model would invent them without end."""
    if any(_overlays(part) for part in parts):
        return
    for part in parts:
        listed = part.get("properties")
        if listed and not part.keys() & OPEN_ENDED and all(key in listed for key in part.get("required", ())):
            part["additionalProperties"] = False


def _overlays(schema: dict[str, Any]) -> bool:
    """Whether several schemas describe one object, so that none of them need list all of its keys."""
    keys = schema.keys()
    return bool(keys & {"allOf", "oneOf"} or (keys & ALTERNATIVES and keys & {"properties", "required"}))


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            value = list(value.values())
        elif key not in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
            continue
        for each in value if isinstance(value, list) else [value]:
            yield from _subschemas(each)


def token_rule(ids: Sequence[int]) -> str:
    """Exactly these tokens, which may be special ones."""
    return " ".join(f"<[{token}]>" for token in ids)


def text_rule(text: str, tokenizer: Any, added: dict[int, Any]) -> str:
    """This text, with any of the `added` tokens that it spells as that token."""
    rules = []
    for token in filter(added.__contains__, tokenizer.encode(text, add_special_tokens=False)):
        before, found, after = text.partition(added[token].content)
        if found:  # It is not, where the token stands for an unknown character.
            rules += [json.dumps(before, ensure_ascii=False)] * bool(before) + [token_rule([token])]
            text = after
    return " ".join(rules + [json.dumps(text, ensure_ascii=False)] * bool(text))
