"""Checks a call that no grammar held against its tool's strict schema."""

import json
import logging
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from mixpass.chat.params import Function

MOST_SECONDS = 0.5  # The engine waits meanwhile, and a client's patterns or references could take for ever.
KEYWORDS = Draft202012Validator.VALIDATORS
log = logging.getLogger(__name__)


def fits_schema(function: Function, arguments: str) -> bool:
    """A schema that cannot be followed proves nothing against a call."""
    try:
        # With a $schema, jsonschema would go back to its own keywords. With no registry, it would fetch a $ref's URL.
        schema = _exact(json.dumps(function.parameters))
        checker = validators.extend(Draft202012Validator, _timed_keywords())(schema, registry=Registry())
        fault = next(checker.iter_errors(_exact(arguments, is_schema=False)), None)
    except Exception as error:
        log.warning("A call of the strict tool %a could not be checked: %s", function.name, type(error).__name__)
        return True
    if fault:
        place = "/".join(map(str, fault.absolute_schema_path))
        log.warning("A call of the strict tool %a breaks its schema at %.200a, so it is content", function.name, place)
    return fault is None


def _exact(text: str, is_schema: bool = True) -> Any:
    """As floats, 0.07 would be no multiple of 0.01."""

    def number(digits: str) -> Decimal | int:
        value = Decimal(digits)
        return int(value) if value.adjusted() < 100 and value == value.to_integral_value() else value

    def without_dialect(part: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key != "$schema" or not isinstance(value, str)}

    return json.loads(text, parse_float=number, object_hook=without_dialect if is_schema else None)


def _timed_keywords() -> dict[str, Any]:
    """The keywords that could run long. Python's `re`, which jsonschema uses, has no timeout and no \\p{L}."""
    deadline, search = time.thread_time() + MOST_SECONDS, partial(regex.search, timeout=MOST_SECONDS)

    def pattern(checker: Any, rule: str, value: Any, _: Any) -> Iterator[Any]:
        if isinstance(value, str) and not search(rule, value):
            yield ValidationError("it does not match")

    def patterned(checker: Any, rules: dict[str, Any], value: Any, _: Any) -> Iterator[Any]:
        for key, each in value.items() if isinstance(value, dict) else ():
            for rule in filter(lambda rule: search(rule, key), rules):
                yield from checker.descend(each, rules[rule])

    def others(keyword: str, checker: Any, rule: Any, value: Any, schema: dict[str, Any]) -> Any:
        if isinstance(value, dict) and (rules := schema.get("patternProperties")):
            value = {key: each for key, each in value.items() if not any(search(rule, key) for rule in rules)}
        return KEYWORDS[keyword](checker, rule, value, schema | {"patternProperties": {}})

    def timed(check: Any, *given: Any) -> Any:
        if time.thread_time() > deadline:
            raise TimeoutError
        return check(*given)

    own = {name: partial(others, name) for name in ("additionalProperties", "unevaluatedProperties")}
    checks = KEYWORDS | own | {"pattern": pattern, "patternProperties": patterned}
    return {name: partial(timed, check) for name, check in checks.items()}
