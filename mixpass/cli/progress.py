"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

FIRST_GAP, LONGEST_GAP = 5, 60  # seconds between two lines of a log; each gap is twice the last
COUNTED = "{desc}: {n_fmt}/{total_fmt} ({percentage:.0f}%) [{elapsed}<{remaining}]"


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"  # Under torchrun, only that one shows progress.


def shows_bars() -> bool:
    return _is_first_rank() and sys.stderr.isatty()


@contextmanager
def waiting(description: str, total: int | None = None, done: int = 0) -> Iterator[tqdm]:
    """Shows the time that the block has taken. With a `total`, it also counts the calls of the bar's `update`."""
    ended, on_terminal = threading.Event(), shows_bars()
    style: dict[str, Any] = {"bar_format": COUNTED if total else "{desc} [{elapsed}]", "smoothing": 0}
    with (
        open(os.devnull, "w") as nowhere,
        tqdm(desc=description, total=total, initial=done, file=None if on_terminal else nowhere, **style) as bar,
    ):

        def log() -> None:
            if _is_first_rank() and not on_terminal:
                print(bar, file=sys.stderr, flush=True)

        def tick() -> None:
            gap = FIRST_GAP
            while not ended.wait(1 if on_terminal else gap):
                gap = min(2 * gap, LONGEST_GAP)
                bar.refresh()
                log()

        log()
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar
        finally:
            ended.set()
            ticker.join()
        if total:
            log()
