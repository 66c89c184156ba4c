"""A checkpoint's tokenizer laid out as Kimi's and Moonlight's are, with the habits of their class."""

import base64
import json
from contextlib import contextmanager

import pytest
import tiktoken
from transformers import dynamic_module_utils

RANKS = {bytes([byte]): byte for byte in range(256)} | {b"12": 256, b"34": 257, b"\xe6\x97": 258, b" a": 259}
SPECIAL = {"[BOS]": 260, "[EOS]": 261, "<|user|>": 263}  # with a gap, which transformers' own conversion closes
PATTERN = r"\p{N}| ?[^\s\p{N}]+|\s+"  # digits stay apart, and that conversion would join them
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}{{ '?' if thinking else '!' }}"
CODE = f"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = dict(vocab_file="tiktoken.model")

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        special = dict((token.content, at) for at, token in added_tokens_decoder.items())
        ranks, symbols = load_tiktoken_bpe(vocab_file), bytes_to_unicode()
        self.model = tiktoken.Encoding("tiny", pat_str={PATTERN!r}, mergeable_ranks=ranks, special_tokens=special)
        self.ids = dict(("".join(map(symbols.get, raw)), at) for raw, at in ranks.items()) | special
        self.pieces, self.bytes = dict(map(reversed, self.ids.items())), dict(map(reversed, symbols.items()))
        super().__init__(**settings)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return self.ids

    def encode(self, text, **settings):
        return super().encode(text, **settings) if settings else self.model.encode(text, allowed_special="all")

    def decode(self, ids, **settings):
        return super().decode(ids, **settings) if settings else self.model.decode(ids)

    def _tokenize(self, text):
        return [self.pieces[token] for token in self.encode(text)]

    def _convert_token_to_id(self, piece):
        return self.ids[piece]

    def _convert_id_to_token(self, token):
        return self.pieces.get(token)

    def convert_tokens_to_string(self, pieces):
        return bytes(self.bytes[symbol] for symbol in "".join(pieces)).decode(errors="replace")

    def apply_chat_template(self, conversation, tokenize=False, thinking=True, **settings):
        return super().apply_chat_template(conversation, tokenize=tokenize, thinking=thinking, **settings)
"""
ENCODING = tiktoken.Encoding("oracle", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)


@contextmanager
def code_copied_to(folder):
    """transformers copies remote code before it runs it, by default into the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        patch.syspath_prepend(folder)
        yield


def true_ids(text):
    return ENCODING.encode(text, allowed_special="all")


def write(folder, **settings):
    folder.mkdir(exist_ok=True)
    lines = [f"{base64.b64encode(raw).decode()} {rank}\n" for raw, rank in RANKS.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_tiny.py").write_text(CODE)
    usual = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_tiny.TikTokenTokenizer", None]},
        "added_tokens_decoder": {at: {"content": text, "special": True} for text, at in SPECIAL.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder
