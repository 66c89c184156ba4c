"""A numeric setting as a spreadsheet writes it in a cell."""

import re
import unicodedata
from typing import Any, get_args, get_origin

from mixpass.chat.params import ChatParams, CompletionParams, FieldError

FIELDS = ChatParams.model_fields | CompletionParams.model_fields
GROUPED = re.compile(r"(-?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")  # 1,024 or 1.024,00
NUMBER = re.compile(r"[+-]?(\d*[.,])?\d+([eE][+-]?\d+)?")


def _types(annotation: Any) -> set[Any]:
    if get_origin(annotation) in (list, dict):
        return set()
    return {annotation} if isinstance(annotation, type) else set().union(*map(_types, get_args(annotation)))


WHOLE = {name for name, field in FIELDS.items() if int in _types(field.annotation)}
REAL = {name for name, field in FIELDS.items() if float in _types(field.annotation)}


def plain_number(name: str, value: Any) -> Any:
    """A numeric setting's text with no digit groups, decimal comma or exponent. Other values stay as they are."""
    if not (isinstance(value, str) and name in WHOLE | REAL):
        return value
    text = unicodedata.normalize("NFKC", value).strip().replace("\u2212", "-")
    # No real setting reaches a thousand, and a whole one has no fraction but zeros.
    if name in WHOLE and (grouped := GROUPED.fullmatch(text)):
        digits = grouped[1].replace(grouped[2], "")
        if re.fullmatch(r"-?\d+[.,]000", text):
            raise FieldError(f'"{text}" may mean {text[:-4]} or {digits}: write one of those', name)
        return digits
    if not NUMBER.fullmatch(text):
        return text
    text = text.replace(",", ".")
    # A spreadsheet rounds a long number, such as a seed, when it writes it with an exponent.
    if name in WHOLE and abs(number := float(text)) < 10**6 and number.is_integer():
        return str(int(number))
    return text
