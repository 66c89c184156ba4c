"""A model with real experts, packed by `weights="int4"`, against llama.cpp's Q4_0: python benchmarks/experts.py FOLDER

`released.py` writes the folder. Every option is at its default, and every prompt is new. The sides take turns. In each
turn llama.cpp runs with flash attention on and off, and has the better of the two.
"""

import argparse
import functools
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp_peer
import torch
from generate import machine, timed

import mixpass

PROMPT, NEW_TOKENS, REQUESTS, BATCH_PROMPT, SHORT_PROMPT = 512, 64, 16, 256, 70
rng = random.Random(0)

Times = dict[str, float]


def prompt(fast: Any, length: int) -> list[int]:
    return [rng.randrange(3, fast.config.vocab_size) for _ in range(length)]


def one_request(fast: Any, length: int = PROMPT, steps: int = NEW_TOKENS) -> Times:
    request = fast.engine.submit(prompt(fast, length), max_new_tokens=1 + steps)
    fast.engine.run_until(lambda: request.finish_reason)
    decode = (request.token_times[-1] - request.token_times[0]) / steps
    return {"prefill, s": request.time_to_first_token, "decode, ms a token": 1e3 * decode}


def first_token(fast: Any) -> Times:
    return {"first token, s": one_request(fast, SHORT_PROMPT, 1)["prefill, s"]}


def batch(fast: Any) -> Times:
    prompts = torch.tensor([prompt(fast, BATCH_PROMPT) for _ in range(REQUESTS)])
    return {"16 requests, s": timed(lambda: fast.generate(prompts, max_new_tokens=NEW_TOKENS))}


def llama_cpp_request(path: Path) -> Times:
    prefill, decode = map(min, zip(*llama_cpp_peer.seconds_on(path, 1, PROMPT, NEW_TOKENS).values(), strict=True))
    return {"prefill, s": prefill, "decode, ms a token": 1e3 * decode / NEW_TOKENS}


def llama_cpp_batch(path: Path) -> Times:
    runs = llama_cpp_peer.seconds_on(path, REQUESTS, BATCH_PROMPT, NEW_TOKENS - 1)  # The prefill gives the first token.
    return {"16 requests, s": min(map(sum, runs.values()))}


def take_turns(sides: dict[str, Callable[[], Times]], turns: int) -> None:
    """Each ratio is the median of the turns' own, to the first side."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(turns):
        for side, run in sides.items():
            for measure, figure in run().items():
                times[measure][side].append(figure)
    for measure, by_side in times.items():
        for side, figures in by_side.items():
            ratios = [theirs / ours for ours, theirs in zip(next(iter(by_side.values())), figures, strict=True)]
            spread = f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{measure:22}{side:18}{statistics.median(figures):8.2f}{spread:>25}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--turns", type=int, default=7, help="of one request; the batch takes half as many")
    parser.add_argument("--no-bf16", action="store_true", help="for a model that does not fit the memory unpacked")
    arguments = parser.parse_args()
    print(machine())
    models = {"mixpass int4": mixpass.load(arguments.folder, weights="int4")}
    if not arguments.no_bf16:
        models["mixpass bf16"] = mixpass.load(arguments.folder)
    for fast in models.values():
        one_request(fast)
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp_peer.write_gguf(fast.config, path := Path(folder) / "model.gguf", "Q4_0")
        for ours, theirs, turns in (
            (one_request, llama_cpp_request, arguments.turns),
            (batch, llama_cpp_batch, arguments.turns // 2),
        ):
            sides = {name: functools.partial(ours, fast) for name, fast in models.items()}
            take_turns(sides | {"llama.cpp Q4_0": functools.partial(theirs, path)}, turns)
    if not arguments.no_bf16:
        engines = {"frozen weights": mixpass.compile(fast, assume_frozen_weights=True), "default": fast}
        take_turns({name: functools.partial(first_token, each) for name, each in engines.items()}, 2 * arguments.turns)


if __name__ == "__main__":
    main()
