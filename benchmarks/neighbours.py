"""What a request's independence of its neighbours costs: python benchmarks/neighbours.py COMMAND MODEL

`deterministic` times that option against the default. `stall` times a stream's gaps while a prompt is prefilled, with
`max_step_seconds=1`, as `mixpass serve` has it, and without. The two take turns, on one copy of the weights.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import mixpass

_random = random.Random(0)


def submit(engine: Any, length: int, new: int) -> Any:
    prompt = [_random.randrange(3, min(9000, engine.vocab_size)) for _ in range(length)]
    return engine.submit(prompt, max_new_tokens=new, do_sample=False, eos_token_id=None)


def in_turns(engines: list[Any], run: Callable[[Any], Any], turns: int) -> list[list[Any]]:
    """Each turn's result for each engine. Which goes first alternates."""
    orders = (1 if turn % 2 else -1 for turn in range(turns))
    return [[run(engine) for engine in engines[::order]][::order] for order in orders]


def whole_run(requests: int, length: int, new: int) -> Callable[[Any], float]:
    def run(engine: Any) -> float:
        start = time.perf_counter()
        for _ in range(requests):
            submit(engine, length, new)
        engine.run_until(lambda: not engine.busy)
        return time.perf_counter() - start

    return run


def deterministic(fast: Any, arguments: argparse.Namespace) -> None:
    engines = [fast.engine, mixpass.compile(fast, deterministic=True).engine]
    in_turns(engines, whole_run(1, 16, 4), 1)
    print("| requests | prompt | new | default, s | deterministic, s | ratio | range |\n" + "| --- " * 7 + "|")
    for requests in arguments.requests:
        load = requests, arguments.prompt, arguments.new
        times = in_turns(engines, whole_run(*load), arguments.turns)
        usual, fixed = map(statistics.median, zip(*times, strict=True))
        ratios = [slow / quick for quick, slow in times]
        spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {' | '.join(map(str, load))} | {usual:.2f} | {fixed:.2f} | {spread} |", flush=True)


def stall(fast: Any, arguments: argparse.Namespace) -> None:
    def run(engine: Any) -> tuple[float, float]:
        stream = submit(engine, 32, 4096)
        engine.run_until(lambda: stream.new_tokens > 3)
        prompt = submit(engine, arguments.prompt, 1)
        engine.run_until(lambda: bool(prompt.finish_reason))
        stream.cancel()
        return max(b - a for a, b in itertools.pairwise(stream.token_times[3:])), prompt.time_to_first_token

    results = in_turns([fast.engine, mixpass.compile(fast, max_step_seconds=1).engine], run, arguments.turns)
    print("| longest gap, s | with max_step_seconds=1 | first token, s | with it | ratio |\n" + "| --- " * 5 + "|")
    for (gap, first), (paced_gap, paced_first) in results:
        print(f"| {gap:.2f} | {paced_gap:.2f} | {first:.1f} | {paced_first:.1f} | {paced_first / first:.2f} |")


def main() -> None:
    commands = {"deterministic": deterministic, "stall": stall}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--new", type=int, default=24, help="tokens")
    arguments = parser.parse_args()
    depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    commands[arguments.command](mixpass.load(arguments.model, arguments.weights, **depth), arguments)


if __name__ == "__main__":
    main()
