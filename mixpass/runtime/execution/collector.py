"""Pauses Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(wanted: bool = True) -> Iterator[None]:
    paused = wanted and gc.isenabled()
    try:
        if paused:
            gc.disable()
        yield
    finally:
        if paused:
            gc.enable()
