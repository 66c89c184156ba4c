"""The GPU tests and benchmarks, most important first, within a time limit: python benchmarks/gpu.py

It runs from a checkout, with nothing installed and no network. Each stage has a process of its own, so a crash or a
hang costs only that stage, and the report is written line by line. The exit status is 1 if a stage failed or ran out
of time. A missed target is reported, and is no failure.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gpu_report import Report

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

STAGES = {  # the function, and its share of the time; what a stage leaves goes to the next
    "kernels": ("gpu_kernels.rates", 10),
    "engine-tests": ("gpu_tests.engine", 9),
    "generate": ("gpu_engine.against_transformers", 9),
    "graphs": ("gpu_engine.graphs", 3),
    "kernel-tests": ("gpu_tests.kernels", 8),
    "split": ("gpu_engine.split", 5),
    "peers": ("gpu_kernels.peers", 5),
    "tiles": ("gpu_kernels.tiles", 4),
    "generate-batch": ("gpu_engine.generate_batch", 4),
}
# Tests time nothing. So beside them these stages run once unreported, and later find their compiled code on disk.
REHEARSALS = {"engine-tests": ["split"], "kernel-tests": ["peers", "tiles"]}  # `split` compiles for all loops
OVERRUN = 2  # times its share that a stage may take, at the cost of the last ones
GRACE = 4  # seconds for an interrupted stage to say how far it got


def run_stage(function: str, report: Report, tiny: bool) -> None:
    os.setsid()  # so that its own children end with it
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(ROOT)
    with report.log.open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.stdout = sys.stderr
    try:
        if not (tiny or importlib.import_module("torch").cuda.is_available()):
            raise RuntimeError("torch sees no GPU; --tiny runs on Triton's interpreter")
        module, name = function.split(".")
        getattr(importlib.import_module(module), name)(report, tiny)
    except Exception as error:
        traceback.print_exc()
        report.fail("the stage", error)
    sys.exit(report.failures > 0)


def _signal(process: BaseProcess, number: int) -> None:
    assert process.pid
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


@contextlib.contextmanager
def running(function: str, report: Report, tiny: bool) -> Iterator[BaseProcess]:
    # A process that has touched CUDA cannot fork, and an import may touch it.
    context: Any = multiprocessing.get_context("fork" if tiny else "spawn")
    process = context.Process(target=run_stage, args=(function, report, tiny))
    process.start()
    try:
        yield process
    finally:
        _signal(process, signal.SIGKILL)
        process.kill()
        process.join(GRACE)  # the next stage must have the GPU to itself


def supervise(function: str, rehearsed: list[str], seconds: float, report: Report, tiny: bool) -> str:
    """Runs a stage in a process of its own for at most `seconds`, and says how it ended."""
    if seconds <= GRACE:
        return "NO TIME LEFT"
    with contextlib.ExitStack() as stack:
        unseen = Report.new(Path(stack.enter_context(tempfile.TemporaryDirectory())), shown=False)
        for other in rehearsed:
            stack.enter_context(running(other, unseen, tiny))
        process = stack.enter_context(running(function, report, tiny))
        process.join(seconds - GRACE)
        if process.exitcode is not None:
            return "passed" if process.exitcode == 0 else f"FAILED (exit status {process.exitcode})"
        _signal(process, signal.SIGINT)
        process.join(GRACE)
        return "OUT OF TIME"


def run(stages: dict[str, tuple[str, int]], seconds: float, report: Report, tiny: bool) -> bool:
    deadline, later = time.monotonic() + seconds, sum(share for _, share in stages.values())
    endings: dict[str, tuple[str, str]] = {}
    unit = seconds / later
    for name, (function, share) in stages.items():
        later -= share
        report.say(f"\n## {name}\n")
        start = time.monotonic()
        allowed = min(deadline - start, max(deadline - start - later * unit, OVERRUN * share * unit))
        rehearsed = [stages[other][0] for other in REHEARSALS.get(name, ()) if other in stages.keys() - endings]
        ending = supervise(function, rehearsed, allowed, report, tiny)
        endings[name] = ending, f"{time.monotonic() - start:.0f}"
        report.say(f"\n{name}: {ending}")
    report.say("\n## Summary\n")
    report.table("stage", "result", "seconds")
    for name, cells in endings.items():
        report.row(name, *cells)
    return all(ending == "passed" for ending, _ in endings.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--seconds", type=float, default=470, help="for all stages together (default: 470)")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="folder for report.md and log.txt")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes on the CPU, in Triton's interpreter")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["TRITON_INTERPRET"] = str(int(options.tiny))
    if options.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        importlib.import_module("mixpass.api")  # once, for all stages
        REHEARSALS.clear()  # The interpreter compiles nothing.
    report = Report.new(options.out.resolve())
    report.say("# mixpass in Triton's interpreter: the figures mean nothing" if options.tiny else "# mixpass on a GPU")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # or the stage would run on, and hold the GPU
    passed = run({name: STAGES[name] for name in options.stages}, options.seconds, report, options.tiny)
    print(f"\nThe report is {report.path}, and tracebacks are in {report.log}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
