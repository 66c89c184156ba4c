"""What multi-token prediction costs on a model with real experts: python benchmarks/drafting.py

The model is `released.py`'s at 5 layers, with a prediction layer, packed by `weights="int4"`. Random weights accept no
drafts, and the engine would soon send none. So this forces one in each step, and gives that step's cost and the share
of drafts that must be accepted to pay for it.
"""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import released
from generate import machine, timed
from workloads import random_prompts

import mixpass
from mixpass.runtime import speculation
from mixpass.runtime.drafting.draft_model import DraftModel

LAYERS, PROMPT, WARM_UP_STEPS, STEPS, TURNS = 5, 256, 12, 16, 5
drafting_seconds: list[float] = []


def time_the_draft_model() -> None:
    draft = DraftModel.draft

    def timed_draft(*args: Any) -> Any:
        start, guesses = time.perf_counter(), draft(*args)
        drafting_seconds.append(time.perf_counter() - start)
        return guesses

    DraftModel.draft = timed_draft


def step_seconds(engine: Any, count: int, **settings: Any) -> float:
    requests = [engine.submit(prompt, max_new_tokens=256, **settings) for prompt in random_prompts(count, PROMPT)]
    engine.run_until(lambda: requests[-1].new_tokens > WARM_UP_STEPS)
    seconds = median(timed(engine.step) for _ in range(STEPS))
    for request in requests:
        request.cancel()
    return seconds


def main() -> None:
    print(machine())
    time_the_draft_model()
    speculation.draft_lengths = lambda offers, *_: [1] * len(offers)
    with tempfile.TemporaryDirectory() as folder:
        whole = mixpass.load(released.write(Path(folder, "whole"), LAYERS, predicts=True), weights="int4").engine
        changes = {"first_k_dense_replace": 0, "vocab_size": whole.vocab_size}
        one_layer = mixpass.load(released.write(Path(folder, "one"), 1, **changes), weights="int4").engine
        for count in 16, 1:
            turns = []
            for _ in range(TURNS):
                plain, peer = step_seconds(whole, count), step_seconds(one_layer, count)
                speculating = step_seconds(whole, count, use_mtp=True)
                drafting = median(drafting_seconds[-STEPS:])
                turns.append((drafting, peer, speculating, plain, drafting / peer, speculating / plain))
            *seconds, over_peer, over_plain = map(median, zip(*turns, strict=True))
            drafting, peer, speculating, plain = (f"{1e3 * each:.1f} ms" for each in seconds)
            print(f"{count} requests: drafting {drafting}, one layer and the head {peer}: {over_peer:.2f}x")
            print(f"  a step with a draft {speculating}, without {plain}: pays above {over_plain - 1:.0%} accepted")


if __name__ == "__main__":
    main()
