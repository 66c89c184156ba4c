"""The `mixpass` command. Each subcommand is a module with `run(arguments)`, imported only when it is chosen."""

import importlib
import logging
import sys
from collections.abc import Sequence

from mixpass.cli.arguments import parse
from mixpass.errors import MixpassError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    # torch says this wherever it finds a CUDA toolkit and no GPU, although the CPU's kernels need neither.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda entry: "No CUDA runtime" not in str(entry.msg))
    try:
        return int(importlib.import_module(f"mixpass.cli.{arguments.command}").run(arguments))
    except (MixpassError, OSError) as error:
        print(f"mixpass: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
