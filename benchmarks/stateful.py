"""Prefix caching and the split on models with state outside their pages: python benchmarks/stateful.py [CASE...]

The models are random, in bf16, with one layer of each kind at its real attention widths and next to no MLP. Each is
measured against itself with the feature off, the two taking turns.
"""

import argparse
from statistics import median
from typing import Any

import sparse
from generate import machine
from workloads import random_prompts

import mixpass
from mixpass import bench

HISTORY, ANSWER, QUESTION, TURNS = 4096, 64, 32, 3
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 64}
HYBRID |= {"mlp_layer_types": ["dense"] * 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def v4() -> Any:
    family, settings, widths, _ = sparse.MODELS["v4"]
    return sparse.build(family, **settings, **widths)


def hybrid() -> Any:
    return sparse.build("kimi_linear", **HYBRID)


def answer(engine: Any, prompt: list[int], tokens: int) -> Any:
    request = engine.submit(prompt, max_new_tokens=tokens, min_new_tokens=tokens)
    engine.run_until(lambda: request.finish_reason)
    return request


def _on_and_off(model: Any) -> list[Any]:
    return [mixpass.compile(model, enable_prefix_caching=each).engine for each in (True, False)]


def next_turn(model: Any) -> None:
    """Times a chat's next turn with prefix caching on and off, at the worst case of 63 recomputed tokens."""
    (on, off), turns = _on_and_off(model), []
    for prompt, question in zip(random_prompts(TURNS, HISTORY - ANSWER), random_prompts(TURNS, QUESTION), strict=True):
        history = answer(on, prompt, ANSWER).ids
        turns.append([answer(each, history + question, 1).time_to_first_token for each in (on, off)])
    cached, plain = map(median, zip(*turns, strict=True))
    print(f"first token after {cached:.3f} s on, {plain:.2f} s off; {plain / cached:.1f}x")
    print(f"a snapshot fills {on.stats.pages_per_snapshot} pages; {on.stats.prefix_hit_tokens // TURNS} tokens found")


def unshared(model: Any) -> None:
    engines = dict(zip(["caching on", "off"], _on_and_off(model), strict=True))
    print(bench.table(bench.compare(engines, bench.synthetic(8, (100, 400), 128), repeats=2 * TURNS)), flush=True)


def split(model: Any) -> None:
    """Compares the split on and off. A step fits 16 decodes and 128 prompt tokens, so nearly all are mixed."""
    sides = {"split on": True, "off": False}
    engines = {
        name: mixpass.compile(model, split_decode_attn=on, batch_max_tokens=144).engine for name, on in sides.items()
    }
    workload = bench.synthetic(32, 2048, 256, concurrency=16)
    print(bench.table(bench.compare(engines, workload, repeats=TURNS, steady=True)), flush=True)


CASES = {f"{build.__name__}-{case.__name__}": (case, build) for build in (v4, hybrid) for case in (next_turn, unshared)}
CASES["v4-split"] = split, v4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    print(machine())
    for name in parser.parse_args().cases:
        measure, build = CASES[name]
        print(f"\n{name}")
        measure(build())


if __name__ == "__main__":
    main()
