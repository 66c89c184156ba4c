"""A MoE model packed by `weights="int4"`, against Q4_0 in llama.cpp and ik_llama.cpp.

    python benchmarks/experts.py FOLDER --llama-cpp PROGRAM --ik-llama-cpp PROGRAM

`released.py` writes the folder, and each PROGRAM is that project's `llama-batched-bench`. mixpass runs with default
options, no drafts, and new random prompts. The sides take turns. In its first turn a peer tries each of its
settings, and from then on only those that were fastest at something. It always has the best of them.

ik_llama.cpp's program feeds token 0 to every row, where llama.cpp's draws random tokens. All rows then choose the same
experts, so a batch reads a fraction of the weights. Change it to draw its tokens too, or only one request compares.
"""

import argparse
import functools
import random
import shlex
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp_peer
import torch
from generate import machine, timed
from llama_cpp_peer import Case, Seconds

import mixpass
from mixpass.hf.loading.pretrained import load_config
from mixpass.hf.packed.layout import on_huge_pages

ONE, FOUR, SIXTEEN = Case(1, 512), Case(4, 128), Case(16, 32)
SHORT_PROMPT = 70
# With flash attention llama.cpp skips other requests' keys, so one cache for all (-kvu) costs it nothing.
SETTINGS = {
    "llama.cpp": ["-fa on -kvu", "-fa off"],
    "ik_llama.cpp": [f"-rtr {flags}" for flags in ("-mla 3 -fa on", "-mla 1 -fa on", "-mla 3 -fa off", "-no-fmoe")],
}
rng = random.Random(0)

Times = dict[str, float]  # by the name of the measure
Side = Callable[[Sequence[Case]], Times]


def decode_measure(case: Case) -> str:
    return f"{case.requests} decoding after {case.prompt_tokens}, ms a step"


def as_times(seconds: dict[Case, Seconds], steps: int) -> Times:
    decodes = {decode_measure(case): 1e3 * each.decode / steps for case, each in seconds.items()}
    return decodes | {f"prefill of {ONE.prompt_tokens}, s": seconds[ONE].prefill}


def engine_seconds(fast: Any, case: Case, steps: int) -> Seconds:
    """Decoding is timed from when the last request has its first token, so that each step has a row for each."""
    engine, vocabulary = fast.engine, range(3, fast.config.vocab_size)
    prompts = [rng.choices(vocabulary, k=case.prompt_tokens) for _ in range(case.requests)]
    requests = [engine.submit(prompt, max_new_tokens=steps + 64, do_sample=False) for prompt in prompts]
    engine.run_until(lambda: all(request.tokens for request in requests))
    before = engine.stats.decode_tokens
    decode = timed(lambda: [engine.step() for _ in range(steps)])
    assert engine.stats.decode_tokens - before == case.requests * steps
    for request in requests:
        request.cancel()
    engine.run_until(lambda: not engine.busy)
    return Seconds(max(request.time_to_first_token for request in requests), decode)


def bytes_of_a_step(fast: Any) -> float:
    """The weights that one token reads: all but the embeddings and the experts that it does not choose."""
    chosen = fast.config.num_experts_per_tok / fast.config.n_routed_experts
    weights = ((name, weight) for name, weight in fast.named_parameters() if "embed_tokens" not in name)
    return sum(weight.nbytes * (chosen if ".experts." in name else 1) for name, weight in weights)


def read_rate() -> float:
    """Bytes a second of torch's sum over far more memory than the caches hold, on the pages that weights get."""
    words = on_huge_pages(torch.empty(1 << 27, device="meta")).fill_(1)
    return words.nbytes / statistics.median(timed(words.sum) for _ in range(15))


class Ours:
    def __init__(self, fast: Any, steps: int) -> None:
        self.fast, self.steps = fast, steps
        self.rates: list[tuple[float, float]] = []  # bytes a second in each turn: one request's steps', the memory's

    def warm_up(self, cases: Sequence[Case]) -> None:
        for case in cases:
            engine_seconds(self.fast, case if case == ONE else case._replace(prompt_tokens=8), 4)

    def __call__(self, cases: Sequence[Case]) -> Times:
        engine_seconds(self.fast, Case(1, 8), 2)
        seconds = {}
        for case in cases:
            seconds[case] = engine_seconds(self.fast, case, self.steps)
            if case == ONE:
                self.rates.append((bytes_of_a_step(self.fast) * self.steps / seconds[ONE].decode, read_rate()))
        return as_times(seconds, self.steps)

    def share_of_read_rate(self) -> str:
        shares, memory = [ours / theirs for ours, theirs in self.rates], [theirs for _, theirs in self.rates]
        return (
            f"one request's step reads {bytes_of_a_step(self.fast) / 1e6:,.0f} MB of weights, at "
            f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) of the memory's "
            f"{statistics.median(memory) / 1e9:.1f} GB/s"
        )


@dataclass
class Peer:
    name: str
    program: str
    settings: list[str]
    model: Path
    steps: int

    def _times(self, flags: list[str], cases: Sequence[Case]) -> Times:
        one_cache = self.name == "ik_llama.cpp" or "-kvu" in flags
        seconds = {}
        for together in [cases] if one_cache else [[case] for case in cases]:
            seconds |= llama_cpp_peer.run(self.program, flags, self.model, together, self.steps)
        return as_times(seconds, self.steps)

    def __call__(self, cases: Sequence[Case]) -> Times:
        runs = {flags: self._times(shlex.split(flags), cases) for flags in self.settings}
        best = {measure: min(runs, key=lambda flags: runs[flags][measure]) for measure in runs[self.settings[0]]}
        if len(runs) > 1:
            for flags, times in runs.items():
                print(f"  {self.name} {flags}: {_listed(times)}", flush=True)
        self.settings = list(dict.fromkeys(best.values()))
        return {measure: runs[flags][measure] for measure, flags in best.items()}


def first_token(fast: Any, _: Sequence[Case]) -> Times:
    return {f"first token after {SHORT_PROMPT}, s": engine_seconds(fast, Case(1, SHORT_PROMPT), 0).prefill}


def _listed(times: Times) -> str:
    return "; ".join(f"{measure}: {figure:.2f}" for measure, figure in times.items())


def take_turns(sides: dict[str, Side], turns: Sequence[Sequence[Case]]) -> None:
    """Each ratio is a side's time over the first side's: the median of the turns' own, and their range."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn, cases in enumerate(turns, start=1):
        for side, run in sides.items():
            print(f"turn {turn}, {side}: {_listed(figures := run(cases))}", flush=True)
            for measure, figure in figures.items():
                times[measure][side].append(figure)
    for measure, by_side in times.items():
        for side, each in by_side.items():
            ratios = [theirs / ours for ours, theirs in zip(next(iter(by_side.values())), each, strict=True)]
            spread = f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{measure:34}{side:18}{statistics.median(each):8.2f}  {spread}", flush=True)


def _program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(found).resolve())


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a plain checkpoint, or one that was packed and saved")
    for name, settings in SETTINGS.items():
        flag = f"--{name.replace('.', '-').replace('_', '-')}"
        parser.add_argument(flag, dest=name, type=_program, metavar="PROGRAM", help="without it, this peer is left out")
        meaning = f"one setting to try, as {flag}-flags='{settings[0]}'; may be repeated. By default {settings}"
        parser.add_argument(f"{flag}-flags", dest=f"{name} flags", action="append", metavar="FLAGS", help=meaning)
    parser.add_argument("--gguf", type=Path, help="the peers' model, written unless it exists; by default FOLDER.gguf")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--turns-of-sixteen", type=int, default=1, help="how many of the turns run sixteen requests")
    parser.add_argument("--steps", type=int, default=32, help="of decoding, in each case")
    parser.add_argument("--bf16", action="store_true", help="add the unpacked model, if the memory holds both")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    given, folder, steps = vars(arguments), arguments.folder.resolve(), arguments.steps
    gguf = arguments.gguf or folder.with_name(f"{folder.name}.gguf")
    peers: dict[str, Side] = {
        name: Peer(name, given[name], given[f"{name} flags"] or settings, gguf, steps)
        for name, settings in SETTINGS.items()
        if given[name]
    }
    if peers and not gguf.exists():
        llama_cpp_peer.write_gguf(load_config(folder), gguf, "Q4_0")
    print(machine(), flush=True)
    ours = {"mixpass int4": Ours(mixpass.load(folder, weights="int4"), steps)}
    if arguments.bf16:
        ours["mixpass bf16"] = Ours(mixpass.load(folder), steps)
    turns = [[ONE, FOUR, SIXTEEN][: 2 + (turn < arguments.turns_of_sixteen)] for turn in range(arguments.turns)]
    for side in ours.values():
        side.warm_up(turns[0])
    take_turns(ours | peers, turns)
    for name, side in ours.items():
        print(f"{name}: {side.share_of_read_rate()}")
    if arguments.bf16:
        default = ours["mixpass bf16"].fast
        engines = {"frozen weights": mixpass.compile(default, assume_frozen_weights=True), "default": default}
        take_turns({name: functools.partial(first_token, each) for name, each in engines.items()}, [[]] * 15)


if __name__ == "__main__":
    main()
