"""The `mixpass` command. Each subcommand is a module with `run(arguments)`, imported only when it is chosen."""

import argparse
import importlib
import logging
import os
from collections.abc import Callable, Sequence

from mixpass.cli.arguments import parse
from mixpass.cli.terminal import note
from mixpass.errors import MixpassError

INTERRUPTED = 130
SHARDED = ("serve", "generate", "chat")


def _status(action: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    try:
        return action(arguments)
    except (MixpassError, OSError) as error:
        note(error)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    return int(importlib.import_module(f"mixpass.cli.{arguments.command}").run(arguments))


def _run_on_ranks(arguments: argparse.Namespace) -> int:
    from mixpass.cli import ranks

    arguments.watchdog = watchdog = ranks.join()
    try:
        watchdog.exit(_status(_run if os.environ["RANK"] == "0" else ranks.follow, arguments))
    except Exception as error:
        watchdog.give_up(error)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    # torch says this wherever it finds a CUDA toolkit and no GPU, although the CPU's kernels need neither.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda entry: "No CUDA runtime" not in str(entry.msg))
    sharded = arguments.command in SHARDED and (os.environ.get("WORLD_SIZE") or "1") != "1"
    return _status(_run_on_ranks if sharded else _run, arguments)
