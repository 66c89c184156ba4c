"""From tokens to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from mixpass.hf.tokenizer import known_ids

BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class Spellings(dict[int, bytes]):
    """The bytes that each token adds to a text, found on first use. They need not be whole characters."""

    def __init__(self, tokenizer: Any) -> None:
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._tokenizer, self._known = tokenizer, known_ids(tokenizer)
        # Some decoders drop the space that opens a text, so a token is decoded after another.
        self._lead = tokenizer("a", add_special_tokens=False).input_ids
        self._lead_length = len(self._decode(self._lead))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self._lead, token])[self._lead_length :] if token in self._known else ""
        spelling = text.encode()
        if "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if fallback := re.fullmatch("<0x(..)>", piece):
                spelling = bytes.fromhex(fallback[1])
            elif set(piece) <= BYTE_OF_SYMBOL.keys():
                spelling = bytes(BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return self.setdefault(token, spelling)

    def name(self, token: int) -> str:
        """As OpenAI's log-probabilities show it."""
        try:
            return self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])


class Transcript:
    """One sequence's text, up to its first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self.length = 0  # characters decoded so far
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may yet turn out to begin a stop string

    def add(self, spelling: bytes, *, may_stop: bool = True, last: bool = False) -> str:
        """The text that this makes certain. `may_stop` is about the stop strings that it completes."""
        new = self._decoder.decode(spelling, last)
        self.length += len(new)
        text, stops, seen = self._held + new, self._stops, len(self._held)
        # A stop string that lies wholly in the held text came while it could not stop.
        starts = (text.find(stop, max(0, seen - len(stop) + 1)) for stop in stops)
        if may_stop and (found := [at for at in starts if at >= 0]):
            self.stopped = True
            return text[: min(found)]
        doubts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        certain = next(doubts, len(text)) if stops and not last else len(text)
        self._held = text[certain:]
        return text[:certain]
