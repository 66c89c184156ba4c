"""What the loop costs as requests multiply: python benchmarks/scaling.py

The model is tiny, so that the loop shows. Steps are timed in this thread's CPU time, between real forward passes, which
leave the processor's caches cold.
"""

import time
from collections import Counter
from typing import Any

import torch
from workloads import tiny

import mixpass
from mixpass import bench

STEPS = 128  # two pages, so that every request takes new ones
OPTIONS = {"compiler": "eager", "batch_max_tokens": 8192}


def milliseconds_a_step(model: Any, running: int, waiting: int) -> tuple[float, float]:
    """A step's mean time in the scheduler, and in everything but `Runner.run`, such as sampling."""
    engine = mixpass.compile(model, max_running_requests=running, **OPTIONS).engine
    for _, prompt, new_tokens in bench.synthetic(running + waiting, (1, 64), 2 * STEPS).with_ids(256):
        engine.submit(prompt, max_new_tokens=new_tokens, eos_token_id=None)
    while engine.step().prefill_tokens:
        pass
    spent = Counter[str]()

    def clock(owner: Any, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args: Any) -> Any:
            start = time.thread_time()
            result = method(*args)
            spent[name] += (time.thread_time() - start) * 1000 / STEPS
            return result

        setattr(owner, name, timed)

    scheduler = engine._queue.scheduler
    for owner, name in [(scheduler, "schedule"), (scheduler, "advance"), (engine.runner, "run"), (engine, "step")]:
        clock(owner, name)
    for _ in range(STEPS):
        assert engine.step().decode_tokens == running
    return spent["schedule"] + spent["advance"], spent["step"] - spent["run"]


def microseconds_a_token(model: Any, requests: int, running: int) -> float:
    """The time for each token over a whole run, `submit` included, with all requests arriving at once."""
    engine = mixpass.compile(model, max_running_requests=running, **OPTIONS).engine
    runs = bench.compare({"": engine}, bench.synthetic(requests, (16, 48), (16, 48)), repeats=3)[""]
    return 1e6 / bench.medians(runs)["tokens_per_second"]


def main() -> None:
    torch.set_num_threads(1)
    model = tiny()
    print("| running | waiting | scheduler, ms a step | all but the model, ms a step |\n| --- | --- | --- | --- |")
    for running, waiting in [(128, 0), (512, 0), (2048, 0), (2048, 8192)]:
        scheduler, loop = milliseconds_a_step(model, running, waiting)
        print(f"| {running:,} | {waiting:,} | {scheduler:.2f} | {loop:.1f} |", flush=True)
    print("\n| requests | at most running | µs a token | with ten times the requests | ratio |")
    print("| --- | --- | --- | --- | --- |")
    for requests, running in [(200, 2048), (256, 256)]:
        few, many = (microseconds_a_token(model, count, running) for count in (requests, 10 * requests))
        print(f"| {requests} | {running:,} | {few:.1f} | {many:.1f} | {many / few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
