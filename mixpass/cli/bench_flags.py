"""The grammar of `mixpass bench`."""

import argparse

from mixpass.cli.flags import add_model, add_options


def add(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_options(parser)
