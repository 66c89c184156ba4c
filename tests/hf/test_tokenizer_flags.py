"""--tokenizer, --chat-template and --trust-remote-code in each command."""

import json
from pathlib import Path

import pytest
import torch

from mixpass.cli import main
from mixpass.cli.arguments import parse
from tests import oracle
from tests.cli.support import QUICK, byte_tokenizer, expected_text

EXACT = ["--max-new-tokens", "6", "--kv-cache-dtype", "auto", *QUICK]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with no tokenizer, and a tokenizer with no template."""
    root = tmp_path_factory.mktemp("files")
    oracle.one_layer().save_pretrained(root / "model")
    (tokenizer := byte_tokenizer()).chat_template = None
    tokenizer.save_pretrained(root / "plain")
    (root / "good.jinja").write_text("({{ messages[0].content }})")
    (root / "bad.jinja").write_text("{{ messages }}\n{% for %}")
    (root / "trace").write_text('{"time": 0, "prompt": "hello", "new_tokens": 1}')
    return root


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.mark.parametrize("command", ["generate", "chat", "explain", "check", "bench", "serve"])
def test_every_command_takes_the_flags(command):
    def flags(*words):
        given = parse([command, "M", *words])
        return given.tokenizer, given.chat_template, given.trust_remote_code, given.weights

    assert flags() == (None, None, False, None)
    words = ["--tokenizer", "T", "--chat-template", "C", "--trust-remote-code", "--weights", "int4"]
    assert flags(*words) == ("T", Path("C"), True, "int4")


@pytest.mark.parametrize(
    ("flags", "sent", "notices"),
    [([], "{}", 1), (["--raw"], "{}", 0), (["--chat-template", "good.jinja"], "({})", 0)],
)
def test_generate_says_once_that_prompts_go_raw(capsys, flags, sent, notices):
    assert main(["generate", "model", "one", "two", "--json", "--tokenizer", "plain", *flags, *EXACT]) == 0
    out, err = capsys.readouterr()
    texts = {result["input"]["prompt"]: result["text"] for result in map(json.loads, out.splitlines())}
    assert texts == {prompt: expected_text(sent.format(prompt)) for prompt in ("one", "two")}
    assert sum("--chat-template" in line and "--raw" in line for line in err.splitlines()) == notices


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("generate model hi --raw", ["--chat-template"]),
        ("check model", ["--chat-template"]),
        ("bench model --trace trace", ["--chat-template"]),
        ("bench model", ["--chat-template", "--tokenizer"]),
        ("explain model", ["--chat-template", "--tokenizer"]),
    ],
)
def test_a_flag_with_no_effect_is_checked_and_named(capsys, words, unused):
    def errors(tokenizer, template):
        # There is no such device, so a run that gets past its tokenizer ends there.
        assert main([*words.split(), "--tokenizer", tokenizer, "--chat-template", template, "--device", "absent"]) == 2
        return capsys.readouterr().err

    assert [line.split()[1] for line in errors("plain", "good.jinja").splitlines() if "no effect" in line] == unused
    assert "chat template, line 2" in errors("plain", "bad.jinja")
    assert "no tokenizer files" in errors("model", "good.jinja")


def test_bench_stores_the_flags(tmp_path):
    flags = ["--tokenizer", "plain", "--chat-template", "good.jinja", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "model", "--trace", "trace", *flags, *QUICK]) == 0
    stored = json.loads((tmp_path / "out.json").read_text())["arguments"]
    assert (stored["tokenizer"], stored["chat_template"], stored["weights"]) == ("plain", "good.jinja", None)


def test_generate_follows_its_own_advice(tmp_path, capsys):
    tiktoken_folder = pytest.importorskip("tests.hf.tiktoken_folder")
    model = oracle.one_layer(vocab_size=512)  # half of its ids are beyond the tokenizer's
    model.save_pretrained(tiktoken_folder.write(tmp_path))
    assert main(["generate", str(tmp_path), "1234", *EXACT]) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    with tiktoken_folder.code_copied_to(tmp_path / "modules"):
        assert main(["generate", str(tmp_path), "1234", "--trust-remote-code", *EXACT]) == 0
    new = model.generate(torch.tensor([tiktoken_folder.true_ids("<|user|>1234?")]), max_new_tokens=6)[0, -6:].tolist()
    assert min(new) < 260 and max(new) > 263
    assert capsys.readouterr().out == tiktoken_folder.ENCODING.decode([token for token in new if token < 260]) + "\n"
