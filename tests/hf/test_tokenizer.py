"""Tokenizers as checkpoints ship them: the right ids, or advice."""

import json
import sys

import pytest
import transformers

from mixpass.errors import ConfigError
from mixpass.hf.tokenizer import load_tokenizer
from tests.cli.support import byte_tokenizer

pytest.importorskip("tiktoken")
from tests.hf import tiktoken_folder

TEXT = "[BOS]1234 a 日本<|user|>"
# Unknown to transformers; known; given a class of transformers' own; and listed as having a wrong class on the Hub.
MODEL_TYPES = ["kimi_k2", "deepseek_v3", "kimi_linear", "qwen2"]


@pytest.fixture(autouse=True)
def no_prompts_and_no_traces(monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on standard input"))
    with tiktoken_folder.code_copied_to(tmp_path / "modules"):
        yield


def configure(folder, model_type):
    """The config's own code is absent, so any attempt to run it fails."""
    config = {"model_type": model_type, "auto_map": {"AutoConfig": "configuration_absent.Config"}}
    config |= {"rope_theta": 5e4, "rope_scaling": {"type": "yarn", "factor": 32.0}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_remote_class_is_run_or_asked_for(tmp_path, model_type):
    folder = configure(tiktoken_folder.write(tmp_path / "kimi"), model_type)
    with pytest.raises(ConfigError, match=r"tokenization_tiny.*--trust-remote-code.*--tokenizer"):
        load_tokenizer(folder)
    assert not (tmp_path / "modules").exists()
    assert load_tokenizer(folder, trust_remote_code=True)(TEXT).input_ids == tiktoken_folder.true_ids(TEXT)


def test_new_ranks_at_an_old_path_are_read(tmp_path):
    ranks = tiktoken_folder.write(tmp_path / "kimi") / "tiktoken.model"
    assert load_tokenizer(ranks.parent, trust_remote_code=True)("a").input_ids == [97]
    ranks.write_text(ranks.read_text().replace("YQ== 97", "Yg== 97").replace("Yg== 98", "YQ== 98"))
    assert load_tokenizer(ranks.parent, trust_remote_code=True)("a").input_ids == [98]


def test_a_file_is_not_taken_for_a_name_on_the_hub():
    with pytest.raises(ConfigError, match="not a folder"):
        load_tokenizer(__file__)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tiktoken")
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ConfigError, match="pip install tiktoken"):
        load_tokenizer(tiktoken_folder.write(tmp_path / "kimi"), trust_remote_code=True)


@pytest.mark.parametrize("trust", [False, True])
def test_ranks_without_their_class_are_refused(tmp_path, trust):
    folder = configure(tiktoken_folder.write(tmp_path / "kimi", auto_map={}), "kimi_linear")
    with pytest.raises(ConfigError, match=r"how to split text.*--tokenizer"):
        load_tokenizer(folder, trust_remote_code=trust)


def test_a_tokenizer_json_stands_in_for_a_remote_class(tmp_path, capsys):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"auto_map": ["absent.Tokenizer", None]}))
    assert load_tokenizer(tmp_path)(TEXT).input_ids == byte_tokenizer()(TEXT).input_ids
    assert "--trust-remote-code" in capsys.readouterr().err


def test_an_unknown_model_type_is_no_obstacle(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(configure(tmp_path, "kimi_k2"))(TEXT).input_ids == byte_tokenizer()(TEXT).input_ids


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizerFast"}])
def test_no_tokenizer_is_made_up(tmp_path, model_type, settings):
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=r"no tokenizer files.*--tokenizer"):
        load_tokenizer(configure(tmp_path, model_type))


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path)("a").input_ids == [100, 1]


def test_a_template_is_text_and_not_a_file_name(tmp_path, capsys):
    byte_tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path, "{{ messages }}").chat_template == "{{ messages }}"
    assert not capsys.readouterr().err
    with pytest.raises(ConfigError, match="never reads `messages`"):
        load_tokenizer(tmp_path, "chat.jinja")
