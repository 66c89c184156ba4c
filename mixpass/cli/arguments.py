"""The command line's grammar."""

import argparse
import dataclasses
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixpass.cli import bench_flags, serve_flags
from mixpass.cli.flags import add_model, add_options, count, keep_abbreviations
from mixpass.config import Options

MAX_KL = {None: 0.02, "int8": 0.02, "int4": 0.25}  # of `check`, by --weights


def compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, checked before any model is loaded."""
    names = {option.name for option in dataclasses.fields(Options)}
    given = {name: setting for name, setting in vars(arguments).items() if name in names}
    Options(**given)
    return given


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixpass", description="Fast generation for models with DeepSeek-style attention."
    )
    parser.add_argument("--version", action="version", version=f"mixpass {version('mixpass')}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="answer a few prompts with a small trained model, beside transformers")
    add_options(demo)

    generate = commands.add_parser("generate", help="continue or answer prompts")
    add_model(generate)
    generate.add_argument("prompts", metavar="PROMPT", nargs="*")
    generate.add_argument("--file", type=Path, help="UTF-8: a prompt on each line, or JSON Lines if named *.jsonl")
    generate.add_argument("--json", action="store_true", help="write JSON Lines, as --file does")
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    generate.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help="default: %(default)s")
    generate.add_argument("--temperature", type=float, help="0 is greedy; default: the model's generation config")
    generate.add_argument("--top-p", type=float)
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--seed", type=int, help="prompt number i, from 0, is sampled with this seed plus i")
    add_options(generate)

    explain = commands.add_parser("explain", help="show what matches in each layer; exit 1 if the model is refused")
    add_model(explain)
    explain.add_argument("--passes", action="store_true", help="also show each pass's matches and time")
    explain.add_argument("--dump", type=Path, metavar="DIR", help="as --passes, and write the graph after each there")

    check = commands.add_parser(
        "check", help="measure what the fp8 cache and --weights cost; exit 1 past the threshold"
    )
    add_model(check)
    check.add_argument("--text", type=Path, help="a UTF-8 file; default: prose from Python's own documentation")
    tokens = check.add_argument("--tokens", type=count, default=768, metavar="N", help="of the text; default: 768")
    keep_abbreviations(check, tokens, "--to", "--tok", "--toke", "--token")
    check.add_argument(
        "--max-kl", type=float, help=f"mean nats a token; default: {MAX_KL[None]}, or {MAX_KL['int4']} in int4"
    )
    add_options(check)

    bench_flags.add(commands.add_parser("bench", help="replay timed arrivals, and report throughput and latency"))
    serve_flags.add(commands.add_parser("serve", help="serve OpenAI's completion and chat API"))
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command != "generate":
        return parser.parse_args(argv)
    # argparse leaves over the prompts that follow an option. Parsing them alone still refuses an unknown option.
    arguments.prompts = arguments.prompts + parser.parse_args(["generate", "MODEL", *rest]).prompts
    return arguments
