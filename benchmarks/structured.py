"""Tokens a second with and without a schema, on the trained model in bf16: python benchmarks/structured.py

Sixteen requests decode together. The schema asks for more than they have room to write, so both sides run equal steps.
The two sides take turns at each step, and so share whatever else the machine is doing. The first round warms up.
"""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

from generate import machine
from pydantic import BaseModel, Field
from transformers import AutoTokenizer
from workloads import trained

import mixpass
from mixpass.hf.demo_model import demo_model_folder

REQUESTS, NEW_TOKENS, ROUNDS = 16, 48, 5


class Person(BaseModel):
    name: str
    age: int
    city: str
    hobbies: list[str]


class People(BaseModel):
    people: list[Person] = Field(min_length=20)


def run(engine: Any, prompts: list[list[int]], settings: dict[str, Any]) -> Iterator[float]:
    """The seconds of each step. The first includes `submit`, which compiles the schema."""
    start = time.perf_counter()
    requests = [
        engine.submit(ids, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, seed=seed, **settings)
        for seed, ids in enumerate(prompts)
    ]
    while engine.busy:
        engine.step()
        yield time.perf_counter() - start
        start = time.perf_counter()
    assert all(request.new_tokens == NEW_TOKENS for request in requests)


def main() -> None:
    print(machine())
    (model, _), tokenizer = trained(), AutoTokenizer.from_pretrained(demo_model_folder())
    engines = [mixpass.compile(model, max_cache_tokens=4096).engine for _ in range(2)]
    prompts = [tokenizer.encode(f"A list of {20 + count} people, in JSON:") for count in range(REQUESTS)]
    rates = []
    for number in range(1 + ROUNDS):
        schema = People.model_json_schema() | {"title": f"People{number}"}  # so that it is compiled each time
        sides = [{"eos_token_id": None}, {"json_schema": schema, "tokenizer": tokenizer}]
        steps = list(zip(*map(run, engines, [prompts] * 2, sides), strict=True))
        rates.append([REQUESTS * NEW_TOKENS / sum(seconds) for seconds in zip(*steps, strict=True)])
    free, typed = map(median, zip(*rates[1:], strict=True))
    low, *_, high = shares = sorted(typed / free for free, typed in rates[1:])
    print(f"{free:.0f} tokens/s free, {typed:.0f} under a schema; {median(shares):.0%} ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main()
