import io
import re
import signal
from pathlib import Path

import pytest

from tests import oracle
from tests.cli.support import byte_tokenizer
from tests.serving import support


def answer(*turns, new=6):
    tokenizer = byte_tokenizer()
    ids = tokenizer("".join(f"<{turn}>" for turn in turns)).input_ids
    return tokenizer.decode(oracle.greedy(oracle.shared_model("deepseek_v3"), ids, new)[0])


@pytest.fixture
def interruptible():
    """A background job inherits an ignored SIGINT."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
def test_a_conversation_reuses_its_prefix_and_outlives_ctrl_c(command, shared_engine, monkeypatch, capsys):
    def step(real=shared_engine.step):
        done = real()
        if (request := done.requests[0]).new_tokens == 2 and request.prompt_length == len("<be brief><hello there>"):
            signal.raise_signal(signal.SIGINT)
        return done

    monkeypatch.setattr(shared_engine, "step", step)
    lines = ["hello there", "", "x" * 100_000, "two\\", "lines", "/clear", "again", "/exit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    shared_engine.reset_prefix_cache()
    assert command("chat", "--system", "be brief") == 1
    out, err = capsys.readouterr()
    first = answer("be brief", "hello there", new=2)
    answers = first, answer("be brief", "hello there", first, "two\nlines"), answer("be brief", "again")
    assert out == "".join(f"{each}\n" for each in answers)
    assert re.findall(r"(\d+) of the prompt's", err) == ["0", "20", "8"]
    assert err.count("[stopped; 2 tokens") == err.count("That message is left out") == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not shared_engine.busy


def test_a_piped_file_may_come_from_windows(command, monkeypatch, capsys):
    raw = b"\xef\xbb\xbftwo\\\r\nlines\r\nnot UTF-8: \xff\r\n/clear\r\nlast\\\r\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(raw), "utf-8", newline="\n"))
    assert command("chat") == 1
    out, err = capsys.readouterr()
    assert out == "".join(answer(turn) + "\n" for turn in ("two\nlines", "last\\"))
    assert err.count("That message is left out") == 1


def test_thinking_is_turned_on_and_goes_back_to_the_template_as_reasoning(command, monkeypatch, capsys):
    turns = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
    Path("thinks.jinja").write_text(turns + "{{ '<think>' if enable_thinking }}")
    prompts = support.script(monkeypatch, "R</think>A")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo"))
    assert command("chat", "--thinking", "--chat-template", "thinks.jinja", "--max-new-tokens", "10") == 0
    assert prompts == ["[|one]<think>", "[|one][R|A][|two]<think>"] and capsys.readouterr().out == "R</think>A\n" * 2
    for name, *prompt in ("chat",), ("generate", "one"):
        assert command(name, *prompt, "--no-thinking") == 2 and "enable_thinking" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["chat"], ["generate", "one"]])
@pytest.mark.parametrize("terminal", [True, False])
def test_an_answer_cannot_drive_a_terminal(command, monkeypatch, capsys, words, terminal):
    written = "\x1b]0;é\x07\r\x9b\x7f\t\n!"
    support.script(monkeypatch, written)
    monkeypatch.setattr("sys.stdin", io.StringIO("one"))
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    assert command(*words, "--max-new-tokens", str(len(written.encode()))) == 0
    assert capsys.readouterr().out == ("\\x1b]0;é\\x07\\x0d\\x9b\\x7f\t\n!" if terminal else written) + "\n"
