"""The grammar of `mixpass serve`."""

import argparse

from mixpass.cli.flags import add_model, add_options


def add(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_options(parser)
