"""Prints text that a model or a file supplied, so that it cannot drive a terminal."""

import sys
from typing import TextIO

from tqdm import tqdm

# Every escape sequence starts with one of these, so text may be translated in chunks that are cut anywhere.
ESCAPED = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def show(text: str, end: str = "\n", file: TextIO | None = None) -> None:
    """As `print`, above any progress bar. A terminal gets control characters spelled out, and a file the text as is."""
    file = file or sys.stdout
    tqdm.write(text.translate(ESCAPED) if file.isatty() else text, file, end)
    file.flush()


def note(message: object) -> None:
    show(f"mixpass: {message}", file=sys.stderr)
