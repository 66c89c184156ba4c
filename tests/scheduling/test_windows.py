import random

import pytest

from mixpass.scheduling.windows import PAGE_SIZE, WindowPages


@pytest.mark.parametrize("window", [1, 10, 16, 17, 128])
def test_a_window_stays_readable_in_a_pool_that_ignores_length(window):
    rng, state_slots, budget = random.Random(window), 4, 70
    pool, ends, written = WindowPages(window, state_slots, budget), [0] * state_slots, {}
    for _ in range(400):
        chunks, room = [], budget
        for state_slot in rng.sample(range(state_slots), rng.randint(1, state_slots)):
            start, size = 0 if rng.random() < 0.02 else ends[state_slot], min(room, rng.choice([1, 1, 5, 33, budget]))
            if size:
                chunks.append((state_slot, start, start + size))
                ends[state_slot], room = start + size, room - size
        for (state_slot, start, end), held in zip(chunks, pool.advance(chunks), strict=True):
            for position in range(max(0, start - window + 1), end):
                page, offset = divmod(position - held.first, PAGE_SIZE)
                assert page >= 0 and held.pages[page] < pool.size
                if position >= start:
                    written[held.pages[page], offset] = state_slot, position
                assert written[held.pages[page], offset] == (state_slot, position)
    assert max(ends) > window and pool.used <= pool.size
