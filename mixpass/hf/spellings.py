"""The bytes of a tokenizer's tokens."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from mixpass.hf.tokenizer import known_ids, tekken_of

BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class Spellings(dict[int, bytes]):
    """The bytes that each token adds to a text, found on first use. They need not be whole characters."""

    def __init__(self, tokenizer: Any) -> None:
        self._tekken = tekken_of(tokenizer)
        if self._tekken:
            self.special = set(tokenizer.all_special_ids)
        else:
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
        if "\ufffd" in text and hasattr(self._tekken, "id_to_byte_piece"):
            spelling = self._tekken.id_to_byte_piece(token)
        elif "\ufffd" in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if fallback := re.fullmatch("<0x(..)>", piece):
                spelling = bytes.fromhex(fallback[1])
            elif set(piece) <= BYTE_OF_SYMBOL.keys():
                spelling = bytes(BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return self.setdefault(token, spelling)

    def special_within(self, text: str) -> dict[int, str]:
        """The special tokens whose text occurs in `text`."""
        spelled = ((token, self[token].decode(errors="replace")) for token in self.special)
        return {token: spelling for token, spelling in spelled if spelling and spelling in text}

    def name(self, token: int) -> str:
        """The token's text as OpenAI's log-probabilities show it."""
        try:
            return self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])
