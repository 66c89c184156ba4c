"""Loads the tokenizer that a command names. transformers is imported late, so that a bad file is reported at once."""

import argparse
import sys
from typing import Any

from mixpass.cli.prompts import read_text
from mixpass.errors import ConfigError

# Why a command has no use for a chat template.
PLAIN = {"check": "check scores plain text", "bench": "bench sends prompts as they are"}
THINKING = {"thinking", "enable_thinking"}


def read_template(arguments: argparse.Namespace) -> str | None:
    if (path := getattr(arguments, "chat_template", None)) is None:
        return None
    if not (template := read_text(path)).strip():
        raise ConfigError(f"the chat template {path} is empty")
    return template


def load_tokenizer(arguments: argparse.Namespace, template: str | None = None) -> Any:
    """`template` is what `read_template` gave, if the caller has read it: the file may be a pipe."""
    given, template = vars(arguments), template or read_template(arguments)
    from mixpass.hf import tokenizer as hf

    name = arguments.model if given.get("tokenizer") is None else arguments.tokenizer
    trust = given.get("trust_remote_code", False)
    if why := "--raw turns chat templates off" if given.get("raw") else PLAIN.get(given.get("command", "")):
        _pass_over_template(template, why)
        return hf.read_tokenizer(name, trust)
    return hf.load_tokenizer(name, template, trust, model=arguments.model)


def thinking_settings(arguments: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """The chat template's variables that --thinking or --no-thinking sets."""
    from mixpass.hf.tokenizer import template_variables, using_template

    if arguments.thinking is None:
        return {}
    with using_template():
        chats = tokenizer.chat_template and not vars(arguments).get("raw")
        names = THINKING & template_variables(tokenizer.get_chat_template()) if chats else None
    if not names:
        raise ConfigError("--thinking and --no-thinking need a chat template that reads thinking or enable_thinking")
    return {"chat_template_kwargs": dict.fromkeys(names, arguments.thinking)}


def pass_over_tokenizer(arguments: argparse.Namespace, why: str) -> None:
    """For a run that reads no text: checks --tokenizer and --chat-template, and says that they have no effect."""
    _pass_over_template(read_template(arguments), why)
    if getattr(arguments, "tokenizer", None) is not None:
        from mixpass.hf.tokenizer import read_tokenizer

        read_tokenizer(arguments.tokenizer, arguments.trust_remote_code)
        print(f"mixpass: --tokenizer has no effect: {why}", file=sys.stderr)


def _pass_over_template(template: str | None, why: str) -> None:
    if template is not None:
        from mixpass.hf.tokenizer import check_template

        check_template(template)
        print(f"mixpass: --chat-template has no effect: {why}", file=sys.stderr)
