"""The `mixpass` command. Each subcommand is a module with `run(arguments)`, imported only when it is chosen."""

import importlib
import sys
from collections.abc import Sequence

from mixpass.cli.arguments import parse
from mixpass.errors import MixpassError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        return int(importlib.import_module(f"mixpass.cli.{arguments.command}").run(arguments))
    except (MixpassError, OSError) as error:
        print(f"mixpass: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
