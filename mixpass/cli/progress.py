"""A running clock for waits that have no steps to count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def waiting(description: str) -> Iterator[None]:
    done = threading.Event()
    with tqdm(desc=description, bar_format="{desc} [{elapsed}]") as clock:

        def tick() -> None:
            while not done.wait(1):
                clock.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
