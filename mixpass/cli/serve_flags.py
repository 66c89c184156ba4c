"""The grammar of `mixpass serve`."""

import argparse

from mixpass.cli.flags import add_model, add_options, count

KEY_VARIABLE = "MIXPASS_API_KEY"


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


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
    add_options(parser)
