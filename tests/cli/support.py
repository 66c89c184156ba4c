"""A tokenizer of bytes, what the commands' models answer, and a batch job's files."""

import functools
import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import oracle

QUICK = ["--compiler", "eager", "--backend", "reference", "--device", "cpu"]
JOB = ("generate", "--file", "in.jsonl", "--output", "out.jsonl")


def byte_tokenizer():
    tokenizer = Tokenizer(
        models.BPE({symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


def expected_text(text):
    tokenizer = byte_tokenizer()
    return tokenizer.decode(oracle.greedy(oracle.one_layer(), tokenizer(text).input_ids, 6)[0])


@functools.cache
def tokens(prompt):
    return oracle.greedy(oracle.shared_model("deepseek_v3"), byte_tokenizer()(f"<{prompt}>").input_ids, 6)[0]


def answer(prompt, new=6):
    return byte_tokenizer().decode(tokens(prompt)[:new])


def write(rows):
    Path("in.jsonl").write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


def stored():
    return sorted(map(json.loads, Path("out.jsonl").read_text().splitlines()), key=lambda result: result["index"])
