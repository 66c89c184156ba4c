import random

import pytest

from mixpass.scheduling.windows import PAGE_SIZE, WindowPages


@pytest.mark.parametrize("window", [1, 10, 16, 17, 128])
def test_a_window_stays_readable_in_a_pool_that_ignores_length(window):
    rng, seats, budget = random.Random(window), 4, 70
    pool, ends, written = WindowPages(window, seats, budget), [0] * seats, {}
    for _ in range(400):
        chunks, room = [], budget
        for seat in rng.sample(range(seats), rng.randint(1, seats)):
            start, size = 0 if rng.random() < 0.02 else ends[seat], min(room, rng.choice([1, 1, 5, 33, budget]))
            if size:
                chunks.append((seat, start, start + size))
                ends[seat], room = start + size, room - size
        for (seat, start, end), held in zip(chunks, pool.advance(chunks), strict=True):
            for position in range(max(0, start - window + 1), end):
                page, offset = divmod(position - held.first, PAGE_SIZE)
                assert page >= 0 and held.pages[page] < pool.size
                if position >= start:
                    written[held.pages[page], offset] = seat, position
                assert written[held.pages[page], offset] == (seat, position)
    assert max(ends) > window and pool.used <= pool.size
