"""A tokenizer of bytes, and what the commands' smallest model answers."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import oracle

QUICK = ["--compiler", "eager", "--backend", "reference", "--device", "cpu"]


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
