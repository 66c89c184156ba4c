"""The command line's grammar."""

import argparse
import dataclasses
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixpass.config import CHOICES, OPTIONAL_SIZES, SIZES, SWITCHES, Options


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _count_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else _count(text)


def _add_options(parser: argparse.ArgumentParser) -> None:
    """Each in both spellings: `--batch-max-tokens`, and `--batch_max_tokens` as other serving systems have it."""
    group = parser.add_argument_group("options of mixpass.compile (see docs/options.md)")
    kinds: dict[str, dict[str, Any]] = {name: {"choices": choices} for name, choices in CHOICES.items()}
    kinds |= {name: {"action": argparse.BooleanOptionalAction} for name in SWITCHES}
    kinds |= {name: {"type": _count, "metavar": "N"} for name in SIZES}
    kinds |= {name: {"type": _count_or_none, "metavar": "N"} for name in OPTIONAL_SIZES}
    for name, kind in kinds.items():
        group.add_argument(
            *dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), default=argparse.SUPPRESS, **kind
        )


def compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, checked before any model is loaded."""
    names = {option.name for option in dataclasses.fields(Options)}
    given = {name: setting for name, setting in vars(arguments).items() if name in names}
    Options(**given)
    return given


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="of the weights"
    )
    parser.add_argument("--device", help="default: cuda if there is one, else cpu")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixpass", description="Fast generation for models with DeepSeek-style attention."
    )
    parser.add_argument("--version", action="version", version=f"mixpass {version('mixpass')}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="answer a few prompts with a small trained model, beside transformers")
    _add_options(demo)

    generate = commands.add_parser("generate", help="continue or answer prompts")
    _add_model(generate)
    generate.add_argument("prompts", metavar="PROMPT", nargs="*")
    generate.add_argument("--file", type=Path, help="UTF-8: a prompt on each line, or JSON Lines if named *.jsonl")
    generate.add_argument("--json", action="store_true", help="write JSON Lines, as --file does")
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    generate.add_argument("--max-new-tokens", type=_count, default=128, metavar="N", help="default: %(default)s")
    generate.add_argument("--temperature", type=float, help="0 is greedy; default: the model's generation config")
    generate.add_argument("--top-p", type=float)
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--seed", type=int, help="prompt number i, from 0, is sampled with this seed plus i")
    _add_options(generate)

    explain = commands.add_parser("explain", help="show what matches in each layer; exit 1 if the model is refused")
    _add_model(explain)

    check = commands.add_parser("check", help="measure what the fp8 cache costs; exit 1 past the threshold")
    _add_model(check)
    check.add_argument("--text", type=Path, help="a UTF-8 file; default: prose from Python's own documentation")
    check.add_argument("--tokens", type=_count, default=768, metavar="N", help="of the text; default: %(default)s")
    check.add_argument("--max-kl", type=float, default=0.02, help="mean nats a token; default: %(default)s")
    _add_options(check)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command != "generate":
        return parser.parse_args(argv)
    # argparse leaves over the prompts that follow an option. Parsing them alone still refuses an unknown option.
    arguments.prompts = arguments.prompts + parser.parse_args(["generate", "MODEL", *rest]).prompts
    return arguments
