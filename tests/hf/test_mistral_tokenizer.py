"""Mistral's tokenizer, with mistral-common installed. That library is the oracle."""

import base64
import json

import pytest
import transformers

from mixpass.chat.params import ChatParams
from mixpass.chat.template import chat_ids
from mixpass.hf.spellings import Spellings
from mixpass.hf.tokenizer import load_tokenizer
from mixpass.hf.tool_formats import FORMATS, tool_format
from mixpass.runtime.grammar import vocabulary_of

pytest.importorskip("mistral_common")
SPECIAL = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
SPECIAL += " [IMG] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK]"
SPECIAL += " [TOOL_CALLS] [PREFIX] [MIDDLE] [SUFFIX]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, special = tmp_path_factory.mktemp("mistral"), SPECIAL.split()
    config = {"pattern": r"\s+|\S", "num_vocab_tokens": 256, "default_vocab_size": 256 + len(special), "version": "v13"}
    tekken = {
        "config": config | {"default_num_special_tokens": len(special)},
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [{"rank": at, "token_str": text, "is_control": True} for at, text in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3"}))
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    return transformers.MistralCommonBackend.from_pretrained(folder)


def test_a_chat_gets_the_ids_that_mistral_common_gives(folder, oracle):
    tools = [{"type": "function", "function": {"name": "f", "description": "[ARGS]", "parameters": {}}}]
    calls = [{"id": id * 9, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}} for id in "ab"]
    chat = [{"role": "user", "content": "é[/INST]</s>"}, {"role": "assistant", "content": "A", "tool_calls": calls}]
    chat += [{"role": "tool", "content": id + "[INST]", "tool_call_id": id * 9} for id in "ba"]
    tokenizer = load_tokenizer(folder)
    assert tool_format(tokenizer, tokenizer.chat_template) == FORMATS["mistral"]
    assert (tokenizer("a").input_ids, tokenizer.eos_token_id) == (oracle("a").input_ids, oracle.eos_token_id)
    ids = chat_ids(ChatParams.of({"messages": chat, "tools": tools}), tokenizer)
    assert ids == oracle.apply_chat_template(chat, tools, return_dict=False)


def test_a_releases_own_template_is_kept(folder, tmp_path):
    load_tokenizer(folder, "{{ messages }}").save_pretrained(tmp_path)
    for name in ("tekken.json", "config.json"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    assert load_tokenizer(tmp_path).chat_template == "{{ messages }}"


def test_a_grammar_takes_the_tokenizer_that_transformers_picks(oracle):
    ids = oracle.encode("é日", add_special_tokens=False)
    assert b"".join(map(Spellings(oracle).__getitem__, ids)) == "é日".encode()
    matcher = vocabulary_of(oracle, len(oracle)).compile('start: "é日"', "none").deep_copy()
    assert matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
