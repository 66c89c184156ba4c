"""Tokenizes a chat so that a message which quotes the template's markers cannot forge a turn.

The chat is rendered a second time, from inputs in which the markers' brackets are replaced by other characters. Only
the markers that this rendering still has are the template's own, however it joins, trims or escapes its inputs.
transformers' `sanitize_control_tokens` looks for whole markers in each input instead. That misses keys and markers
split between inputs, Kimi's tokenizer cannot follow it, and 5.17 lacks it.
"""

import functools
import json
import re
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import Any

from mixpass.errors import RequestError

# A template may build such a token from pieces, or leave it to the model.
MARKER_LIKE = re.compile(r"[|\uff5c]|^\W.*(system|developer|user|assistant|tool|think).*\W$", re.IGNORECASE)
BRACKETED = re.compile(r"<\W*\w.*>|\[\W*\w.*]")
STAND_INS = range(0x20000, 0x110000)  # The first are rare letters, which `repr` and `trim` leave alone.
ESCAPED_STAND_IN = re.compile(r"\\ud[89ab]..\\ud[c-f]..")
FREE_TEXTS = ("content", "name")  # No template compares these with a fixed word, as it does a role or a type.

Quote = Callable[[Any], Any]  # applied to each of a template's inputs that must stay text


def as_it_is(value: Any) -> Any:
    return value


class ControlTokens:
    """The special tokens, and the other added tokens that are markup and not words."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._ids = _unlisted_markers(tokenizer) | {
            added.content: token
            for token, added in tokenizer.added_tokens_decoder.items()
            if (text := added.content.strip())
            if added.special
            or (not text.isalnum() and len(text) > 1 and (text in template or MARKER_LIKE.search(text)))
        }
        self._pattern = _any_of(frozenset(self._ids))
        self._watched = set(self._ids.values()) - {tokenizer.unk_token_id}  # That one stands for plain text too.

    def encode(self, text: str, render: Callable[[Quote], str]) -> list[int]:
        """The ids of `text`, which is `render(as_it_is)`."""
        disguise = _Disguise(self._ids, text)
        disguised = disguise.unescape(render(disguise.hide))
        if self._pattern.findall(text) == self._pattern.findall(disguised):  # It quotes nothing.
            disguised = text
        own, text = list(self._pattern.finditer(disguised)), disguise.reveal(disguised)
        edges = [0, *(edge for each in own for edge in each.span()), len(text)]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        cuts = [_cut_within(quoted) for start, end in gaps for quoted in self._pattern.finditer(text, start, end)]
        return [token for start, end in pairwise([0, *cuts, len(text)]) for token in self._piece(text, start, end, own)]

    def _piece(self, text: str, start: int, end: int, own: list[re.Match[str]]) -> list[int]:
        """A normalizer may make a marker out of other characters. Then the piece is halved until it cannot."""
        ids = self._plain_ids(text[start:end], continues=start > 0)
        markers = own[bisect_left(own, start, key=re.Match.start) : bisect_left(own, end, key=re.Match.start)]
        if not Counter(filter(self._watched.__contains__, ids)) - Counter(self._ids[each[0]] for each in markers):
            return ids
        edges = [edge for each in markers for edge in each.span() if start < edge < end]
        if not edges and (markers or end - start == 1):
            raise RequestError(f"the tokenizer has no way to write {text[start:end]!r} as text")
        middle = edges[len(edges) // 2] if edges else (start + end) // 2
        return self._piece(text, start, middle, own) + self._piece(text, middle, end, own)

    def _plain_ids(self, text: str, continues: bool = False) -> list[int]:
        """SentencePiece puts a space before a text, so one that continues another is encoded after a line break."""
        if continues and (ids := self._plain_ids("\n" + text))[: len(self._line_break)] == self._line_break:
            return ids[len(self._line_break) :]
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    @functools.cached_property
    def _line_break(self) -> list[int]:
        return self._plain_ids("\n")


_unlisted: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _unlisted_markers(tokenizer: Any) -> dict[str, int]:
    """A tokenizer written in Python, as Kimi's is, may know markers that it does not list among its added tokens."""
    if tokenizer not in _unlisted:
        vocabulary = {} if tokenizer.is_fast else tokenizer.get_vocab()
        _unlisted[tokenizer] = {
            text: token
            for text, token in vocabulary.items()
            if BRACKETED.fullmatch(text) and token in tokenizer(text, add_special_tokens=False).input_ids
        }
    return _unlisted[tokenizer]


def _cut_within(marker: re.Match[str]) -> int:
    """Where a word begins or ends, since a tokenizer would split plain text near there too."""
    edge = re.search(r"(?<=.)\b(?=.)", marker[0], re.DOTALL)
    return marker.start() + (edge.start() if edge else 1)


@functools.lru_cache(8)
def _any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Matches the longest. It is a trie, since a tokenizer may have a thousand markers that begin alike."""

    def branches(rests: list[str]) -> str:
        if len(rests) == 1:
            return re.escape(rests[0])
        groups = groupby(rests, key=lambda rest: rest[:1])
        options = [re.escape(first) + branches([each[1:] for each in same]) if first else "" for first, same in groups]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(branches(sorted(texts, reverse=True)) if texts else "(?!)")


class _Disguise:
    """Replaces characters, one for one, by others that the chat does not hold."""

    def __init__(self, markers: Iterable[str], chat: str) -> None:
        taken = {*chat, *ESCAPED_STAND_IN.findall(chat)}
        self._unused = (each for each in map(chr, STAND_INS) if each not in taken and _escaped(each) not in taken)
        self._stand_ins: dict[str, str] = {}
        self._markers = "\0".join(markers)
        self._brackets: set[str] = set()
        self._words: list[str] = []  # Markers with no brackets are hidden only where they are whole.
        for marker in markers:
            if signs := re.findall(r"""[^\w\s"'\\]""", marker):
                self._brackets |= {signs[0], signs[-1]}
            else:
                self._words.append(marker)

    def hide(self, value: Any, is_free_text: bool = False) -> Any:
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each, key in FREE_TEXTS) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.hide, value))
        if not isinstance(value, str):
            return value
        # A template could put the brackets around it.
        inner = [core] if is_free_text and (core := value.strip()) and core in self._markers else []
        for text in (*self._words, *inner, *self._brackets):
            value = value.replace(text, self._stand_in(text[0]) + text[1:])
        return value

    def unescape(self, text: str) -> str:
        """Where the template wrote JSON in ASCII, puts what it would have written, still in disguise."""
        written = {_escaped(stand_in): _escaped(each) for each, stand_in in self._stand_ins.items()}
        return ESCAPED_STAND_IN.sub(
            lambda each: "".join(map(self._stand_in, written.get(each[0], ""))) or each[0], text
        )

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            self._stand_ins[character] = next(self._unused)
        return self._stand_ins[character]


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
