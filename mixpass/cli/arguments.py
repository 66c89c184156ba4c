"""The command line's parser, and the settings that its flags stand for."""

import argparse
import dataclasses
import json
import math
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixpass.cli import bench_flags, serve_flags
from mixpass.cli.flags import add_answer, add_model, add_options, add_serving, count
from mixpass.cli.prompts import read_text
from mixpass.config import Options
from mixpass.errors import ConfigError, RequestError

MAX_KL = {None: 0.02, "int8": 0.02, "int4": 0.25}  # of `check`, by --weights
SERVING_STEP_SECONDS = 1.0  # so that one client's prompt does not stall another's stream


def compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `compile` that were given, checked before any model is loaded."""
    names = {option.name for option in dataclasses.fields(Options)}
    given = {name: setting for name, setting in vars(arguments).items() if name in names}
    Options(**given)
    return given


def _response_format(given: str | None) -> Any:
    if given is None:
        return None
    from mixpass.chat.params import ResponseFormat  # pydantic is slow to import

    text = given if given.lstrip().startswith("{") else read_text(Path(given))
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"--json-schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("--json-schema must be a JSON object")
    return ResponseFormat.of({"type": "json_schema", "json_schema": {"schema": schema}})


def answer_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_answer` that were given, by the chat layer's names."""
    named = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    sampling = {name: setting for name, setting in named.items() if setting is not None}
    for name, setting in sampling.items():
        if not 0 <= setting <= (1 if name == "top_p" else math.inf):
            raise RequestError(f"--{name.replace('_', '-')} cannot be {setting}")
    if arguments.temperature == 0 and len(sampling) > 1:
        raise RequestError("--top-p and --top-k are for sampling, which --temperature 0 turns off")
    others = {"max_tokens": arguments.max_new_tokens, "seed": arguments.seed}
    others["response_format"] = _response_format(arguments.json_schema)
    return sampling | {name: setting for name, setting in others.items() if setting is not None}


def draft_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The request settings that the drafting flags stand for. The assistant model is added once it has loaded."""
    width = arguments.num_draft_tokens
    if arguments.use_mtp:
        return {"use_mtp": width or True}
    if width and not arguments.assistant_model:
        raise ConfigError("--num-draft-tokens needs --use-mtp or --assistant-model")
    if width:
        return {"num_assistant_tokens": width, "num_assistant_tokens_schedule": "constant"}
    return {"prompt_lookup_num_tokens": width} if (width := arguments.prompt_lookup_num_tokens) else {}


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mixpass", description="Fast generation for models with DeepSeek-style attention."
    )
    parser.add_argument("--version", action="version", version=f"mixpass {version('mixpass')}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="answer a few prompts with a small trained model, beside transformers")
    demo.set_defaults(dtype="bfloat16", device=None)
    add_options(demo)

    generate = commands.add_parser("generate", help="continue or answer prompts")
    add_model(generate)
    generate.add_argument("prompts", metavar="PROMPT", nargs="*")
    generate.add_argument("--file", type=Path, help="lines of text, JSON Lines, a JSON array or CSV; - is stdin")
    generate.add_argument("--encoding", metavar="NAME", help="of --file, such as cp1252 or utf-16; default: UTF-8")
    generate.add_argument("--prompt-column", metavar="NAME", help="the column or key that holds the prompts")
    generate.add_argument("--json", action="store_true", help="write JSON Lines, as --file does")
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    generate.add_argument("--output", type=Path, metavar="FILE", help="write JSON Lines there, each as it finishes")
    generate.add_argument("--resume", action="store_true", help="run the rows that --output lacks, or that failed")
    add_answer(generate, max_new_tokens=128)
    serve_flags.add_parsers(generate)
    add_serving(generate)
    add_options(generate)

    chat = commands.add_parser("chat", help="talk with a model in the terminal")
    add_model(chat)
    add_answer(chat, max_new_tokens=None)
    add_serving(chat)
    add_options(chat)

    explain = commands.add_parser("explain", help="show what matches in each layer; exit 1 if the model is refused")
    add_model(explain)
    explain.add_argument("--passes", action="store_true", help="also show each pass's matches and time")
    explain.add_argument("--dump", type=Path, metavar="DIR", help="as --passes, and write the graph after each there")

    check = commands.add_parser(
        "check", help="measure what the fp8 cache and --weights cost; exit 1 past the threshold"
    )
    add_model(check)
    check.add_argument("--text", type=Path, help="a UTF-8 file; default: prose from Python's own documentation")
    check.add_argument("--tokens", type=count, default=768, metavar="N", help="of the text; default: 768")
    check.add_argument(
        "--max-kl", type=float, help=f"mean nats a token; default: {MAX_KL[None]}, or {MAX_KL['int4']} in int4"
    )
    add_options(check)

    bench_flags.add(commands.add_parser("bench", help="replay timed arrivals, and report throughput and latency"))
    serve_flags.add(serve := commands.add_parser("serve", help="serve OpenAI's completion and chat API"))
    add_serving(serve)
    serve.set_defaults(max_step_seconds=SERVING_STEP_SECONDS)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command != "generate":
        return parser.parse_args(argv)
    # argparse leaves over the prompts that follow an option. Parsing them alone still refuses an unknown option.
    arguments.prompts = arguments.prompts + parser.parse_args(["generate", "MODEL", *rest]).prompts
    return arguments
