"""A tokenizer written in Python, as Kimi's is, behind the server."""

import json
import random

import pytest
import transformers

from mixpass.chat.text import Transcript
from mixpass.hf.spellings import Spellings
from mixpass.hf.tokenizer import load_tokenizer
from tests import oracle
from tests.serving import support

tiktoken_folder = pytest.importorskip("tests.hf.tiktoken_folder")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    with tiktoken_folder.code_copied_to(tmp_path_factory.mktemp("modules")):
        return load_tokenizer(tiktoken_folder.write(tmp_path_factory.mktemp("kimi")), trust_remote_code=True)


@pytest.fixture(scope="module")
def served(tokenizer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "tokenizer", lambda: tokenizer)
        patch.setattr(support, "model", lambda: oracle.one_layer(vocab_size=270))
        with support.serving() as server:
            patch.undo()
            yield server


def test_any_tokens_read_as_tiktoken_reads_them(tokenizer):
    spellings, draw = Spellings(tokenizer), random.Random(0)
    assert not isinstance(tokenizer, transformers.PreTrainedTokenizerFast)
    for _ in range(200):
        ids, transcript = draw.choices(range(270), k=12), Transcript()
        text = "".join(transcript.add(spellings[token]) for token in ids) + transcript.add(b"", last=True)
        assert text == tiktoken_folder.ENCODING.decode([token for token in ids if token < 262 or token == 263])


def test_an_echo_places_each_token(served):
    (choice,) = served.complete(prompt="[BOS]12 a日x", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.tokens == ["[BOS]", "1", "2", " a", "bytes:\\xe6\\x97", "bytes:\\xa5", "x"]
    assert (choice.text, choice.logprobs.text_offset) == ("[BOS]12 a日x", [0, 5, 6, 7, 9, 9, 10])


def test_a_chat_streams_up_to_a_stop_string(served):
    chat = {"messages": [{"role": "user", "content": "1234"}], "max_tokens": 12, "logprobs": True}
    bias = dict.fromkeys(map(str, b"abcdef"), 50)
    settings = {"logit_bias": bias, "frequency_penalty": 2}
    off = {"extra_body": {"chat_template_kwargs": {"thinking": False}}}
    (whole,) = served.chat(**chat, **settings, **off).choices
    (plain,) = served.complete(prompt=tiktoken_folder.true_ids("<|user|>1234!"), max_tokens=12, **settings).choices
    text = whole.message.content
    assert text == plain.text == "".join(each.token for each in whole.logprobs.content)
    chunks = served.chat(**chat, **settings, **off, stop=text[3:5], stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text[:3] != ""


def test_a_schema_holds_with_this_tokenizer_too(served):
    schema = {"properties": {"a": {"enum": ["12 a日", 34]}}, "required": ["a"], "type": "object"}
    typed = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = served.chat(messages=[{"role": "user", "content": "1"}], response_format=typed, temperature=1, seed=0, n=8)
    assert {json.loads(choice.message.content)["a"] for choice in reply.choices} == {"12 a日", 34}
