"""`mixpass chat`"""

import argparse
import io
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mixpass.cli.arguments import answer_settings, compile_options
from mixpass.cli.terminal import note, show
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import ConfigError, RequestError

CLEAR, EXIT = "/clear", "/exit"
HELP = f"Ctrl-C stops an answer, {CLEAR} starts again, and {EXIT} or Ctrl-D leaves. A final \\ continues a line."


def _messages() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  With it, `input` edits lines and recalls earlier ones.
    elif isinstance(sys.stdin, io.TextIOWrapper):  # A file may have a byte order mark, and Windows' line ends.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while True:
        try:
            text = input("\n> " if typed else "")
            with suppress(EOFError):  # The last line is still a message.
                while text.endswith("\\"):
                    text = text[:-1] + "\n" + input("  " if typed else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not typed:
                raise
            print(f"\n{HELP}", file=sys.stderr)
            continue
        if text.strip() == EXIT:
            return
        if text.strip():
            yield text


def _stream(reader: Any, messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Prints the answer as it comes, and returns it as a message."""
    # The answer stops between two steps: an exception inside one would drop the cached conversation.
    stopped, deltas = threading.Event(), []
    usual = signal.signal(signal.SIGINT, lambda *_: stopped.set())
    start = time.perf_counter()
    try:
        (choice,) = reader.start({"messages": messages})
        while not choice.finish_reason:
            if stopped.is_set():
                choice.request.cancel()
            else:
                reader.engine.step()
            choice.read()
            deltas.append(delta := choice.take())
            show(delta.raw if choice.params.response_format.type == "text" else delta.text, end="")
    finally:
        signal.signal(signal.SIGINT, usual)
    print(flush=True)
    if choice.error:
        raise RequestError(str(choice.error))
    request, cached = choice.request, choice.request.cached_tokens or 0
    end = {"cancelled": "stopped; ", "length": "cut at the limit; "}.get(choice.finish_reason, "")
    figures = f"{request.new_tokens} tokens in {time.perf_counter() - start:.1f} s"
    print(f"[{end}{figures}; {cached} of the prompt's {request.prompt_length} were cached]", file=sys.stderr)
    content, reasoning = "".join(each.text for each in deltas), "".join(each.reasoning for each in deltas)
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or None}


def run(arguments: argparse.Namespace) -> int:
    options, flags, tokenizer = compile_options(arguments), answer_settings(arguments), load_tokenizer(arguments)
    if not tokenizer.chat_template:
        raise ConfigError("chat needs a chat template, and the tokenizer has none: give one with --chat-template FILE")
    from mixpass.cli.loading import start_rows  # slow, so after the checks above

    # A template with no key for reasoning gets it back as part of the content.
    splits = "reasoning_content" in str(tokenizer.chat_template)
    reader = start_rows(arguments, options, flags, tokenizer, splits_reasoning=splits)
    history: list[dict[str, Any]] = []
    failed = False
    print(HELP, file=sys.stderr)
    for text in _messages():
        if text.strip() == CLEAR:
            history = []
            continue
        asked = [*history, {"role": "user", "content": text}]
        try:
            history = [*asked, _stream(reader, asked)]
        except RequestError as error:
            failed = True
            note(f"{error}. That message is left out; {CLEAR} starts again.")
    return int(failed)
