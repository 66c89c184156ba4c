"""The flags of `mixpass serve`."""

import argparse
import re
from typing import Any

from mixpass.cli.flags import add_model, add_options, count

KEY_VARIABLE = "MIXPASS_API_KEY"
REASONING_PARSERS = ("auto", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "kimi_k2", "mistral", "qwen3")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _origins(text: str) -> list[str]:
    """Origins that are separated by commas, or in a JSON list as vLLM takes them."""
    origins = [each.strip(' "').rstrip("/").lower() for each in re.sub(r'^\[(.*")\]$', r"\1", text).split(",")]
    for origin in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+", origin):
            raise argparse.ArgumentTypeError(f"{origin!r} is not an origin, such as http://localhost:3000")
    return origins


def add(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one; default: %(default)s")
    parser.add_argument("--served-model-name", metavar="NAME", help="what clients call the model; default: MODEL")
    parser.add_argument("--api-key", metavar="KEY", help=f"required of clients; default: ${KEY_VARIABLE}, or none")
    parser.add_argument(
        "--max-body-bytes", type=count, default=32 * 2**20, metavar="N", help="413 beyond it; default: %(default)s"
    )
    parser.add_argument(
        "--max-queued-requests",
        type=count,
        default=4096,
        metavar="N",
        help="sequences running or waiting, 429 beyond it; default: %(default)s",
    )
    parser.add_argument(
        "--log-level", choices=["info", "warning", "error"], default="info", help="info, the default, logs every call"
    )
    add_parsers(parser)
    parser.add_argument(
        "--allowed-origins",
        type=_origins,
        action="extend",
        default=[],
        metavar="URL,...",
        help="web pages that may call the server (CORS), or '*' for all; default: none",
    )
    add_options(parser)


def add_parsers(parser: argparse.ArgumentParser) -> None:
    """The flags that say how answers are parsed. `generate` has them too."""
    parser.add_argument(
        "--tool-call-parser",
        metavar="NAME|FILE",
        help="the format of tool calls, or a response template in JSON; default: the checkpoint's own, or else by the "
        "chat template",
    )
    parser.add_argument(
        "--reasoning-parser",
        nargs="?",
        const="auto",
        choices=REASONING_PARSERS,
        metavar="NAME",
        help="give every chat's reasoning a field of its own; vLLM's names for <think> are accepted, and mean the same",
    )


def parsers(arguments: argparse.Namespace) -> dict[str, Any]:
    """The chat layer's options for the flags of `add_parsers`."""
    from mixpass.hf.tool_formats import read_override  # slow

    parser = read_override(arguments.tool_call_parser) if arguments.tool_call_parser else None
    return {"tool_call_parser": parser, "splits_reasoning": arguments.reasoning_parser is not None}
