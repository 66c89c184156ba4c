"""`mixpass bench`"""

import argparse
import dataclasses
import functools
import itertools
import json
import platform
import sys
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mixpass import bench
from mixpass.cli.arguments import compile_options
from mixpass.cli.bench_flags import SYNTHETIC
from mixpass.cli.tokenizer import load_tokenizer, pass_over_tokenizer
from mixpass.cli.traces import read_trace
from mixpass.config import Options
from mixpass.errors import ConfigError


def _variants(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The options of each engine, by its label."""
    common, compared = compile_options(arguments), dict(arguments.compare)
    names = [*common, *(name for name, _ in arguments.compare)]
    if twice := [name for name in compared if names.count(name) > 1]:
        raise ConfigError(f"{twice[0]} is compared, so it cannot be given a second time")
    variants = {}
    for words in itertools.product(*compared.values()):
        chosen = dict(zip(compared, words, strict=True))
        options = common | {name: compared[name][word] for name, word in chosen.items()}
        Options(**options)
        variants[" ".join(f"{name}={word}" for name, word in chosen.items()) or "mixpass"] = options
    return variants


def _workload(arguments: argparse.Namespace, tokenizer: Callable[[], Any]) -> bench.Workload:
    given = {name: setting for name in SYNTHETIC if (setting := getattr(arguments, name)) is not None}
    common = {name: getattr(arguments, name) for name in ("concurrency", "shared_prefix", "seed")}
    if arguments.trace is None:
        return bench.synthetic(**SYNTHETIC | given, **common)
    if given:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} is for made-up arrivals, and --trace gives its own")
    return bench.Workload(read_trace(arguments.trace, lambda text: tokenizer()(text).input_ids), **common)


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        if not find_spec("matplotlib"):
            raise ConfigError('--plot needs matplotlib: pip install "mixpass[plot]"')
        from mixpass.bench.plot import formats

        if arguments.plot.suffix.lower().removeprefix(".") not in formats():
            raise ConfigError(f"the name of the plot, {arguments.plot}, must end in one of .{', .'.join(formats())}")
    files = [path.resolve() for path in (arguments.trace, arguments.json, arguments.plot) if path]
    if len(set(files)) < len(files):
        raise ConfigError("--trace, --json and --plot must be different files")
    for path in filter(None, (arguments.json, arguments.plot)):
        existed = path.exists()
        path.open("a").close()  # an earlier result stays until there is a new one
        if not existed:
            path.unlink()


def _machine(model: Any) -> str:
    import torch
    from torch.utils import collect_env

    from mixpass.hf.model import model_device

    if (device := model_device(model)).type == "cuda":
        return str(torch.cuda.get_device_name(device))
    lines = collect_env.get_cpu_info(collect_env.run).splitlines()
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("Model name")), platform.machine())
    return f"{name}, threads: {torch.get_num_threads()}"


def run(arguments: argparse.Namespace) -> int:
    tokenizer = functools.cache(lambda: load_tokenizer(arguments))
    variants, workload = _variants(arguments), _workload(arguments, tokenizer)
    _check_outputs(arguments)
    if not tokenizer.cache_info().currsize:
        pass_over_tokenizer(arguments, "no prompt of this run is text")
    if last := max(arrival.time for arrival in workload.arrivals):
        print(f"In each run, requests arrive for {last:,.1f} seconds.", file=sys.stderr)
    from mixpass.cli.loading import compile_model, load_model  # slow, so after the checks above

    model = load_model(arguments)
    engines = {label: compile_model(model, options).engine for label, options in variants.items()}
    results = bench.compare(
        engines, workload, repeats=arguments.repeats, warm_ups=arguments.warm_ups, steady=arguments.steady
    )
    machine, dtype = _machine(model), str(model.dtype).removeprefix("torch.")
    title = f"{Path(arguments.model).name} in {dtype}, {len(workload.arrivals)} requests; {machine}"
    print(f"{title}\n\n{bench.table(results)}", flush=True)
    if arguments.json:
        settings = bench.as_json(results)
        for label, engine in engines.items():
            settings[label]["options"] = dataclasses.asdict(engine.options)
        versions = {name: version(name) for name in ("mixpass", "torch", "transformers")}
        report = {"arguments": vars(arguments), "machine": machine, "versions": versions, "results": settings}
        arguments.json.write_text(json.dumps(report, default=str) + "\n")
    if arguments.plot:
        from mixpass.bench.plot import draw

        draw(results, title).savefig(arguments.plot, dpi=100)
    return 0
