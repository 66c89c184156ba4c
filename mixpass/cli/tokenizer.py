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
    if (path := arguments.chat_template) is None:
        return None
    if not (template := read_text(path)).strip():
        raise ConfigError(f"the chat template {path} is empty")
    return template


def load_tokenizer(arguments: argparse.Namespace, template: str | None = None) -> Any:
    """`template` is what `read_template` gave, if the caller has read it: the file may be a pipe."""
    template = template or read_template(arguments)
    from mixpass.hf import tokenizer as hf

    name = arguments.model if arguments.tokenizer is None else arguments.tokenizer
    if why := "--raw turns chat templates off" if vars(arguments).get("raw") else PLAIN.get(arguments.command):
        _pass_over_template(template, why)
        return hf.read_tokenizer(name, arguments.trust_remote_code)
    return hf.load_tokenizer(
        name,
        template,
        arguments.trust_remote_code,
        model=arguments.model,
        allow_control_tokens=arguments.allow_control_tokens,
    )


def checked_variables(tokenizer: Any) -> set[str]:
    """The variables of the tokenizer's chat template, if it has one. A template that cannot be used is refused."""
    from mixpass.hf.tokenizer import template_variables, using_template

    with using_template():
        return template_variables(tokenizer.get_chat_template()) if tokenizer.chat_template else set()


def thinking_settings(arguments: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """The chat template's variables that --thinking or --no-thinking sets."""
    if arguments.thinking is None:
        return {}
    if vars(arguments).get("raw") or not (names := THINKING & checked_variables(tokenizer)):
        raise ConfigError("--thinking and --no-thinking need a chat template that reads thinking or enable_thinking")
    return {"chat_template_kwargs": dict.fromkeys(names, arguments.thinking)}


def pass_over_tokenizer(arguments: argparse.Namespace, why: str) -> None:
    """For a run that reads no text: checks --tokenizer and --chat-template, and says that they have no effect."""
    _pass_over_template(read_template(arguments), why)
    if arguments.tokenizer is not None:
        from mixpass.hf.tokenizer import read_tokenizer

        read_tokenizer(arguments.tokenizer, arguments.trust_remote_code)
        print(f"mixpass: --tokenizer has no effect: {why}", file=sys.stderr)


def _pass_over_template(template: str | None, why: str) -> None:
    if template is not None:
        from mixpass.hf.tokenizer import check_template

        check_template(template)
        print(f"mixpass: --chat-template has no effect: {why}", file=sys.stderr)
