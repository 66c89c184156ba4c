"""The stages of `gpu.py` that time kernels. A result is checked before it is timed."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import NamedTuple

import torch
from gpu_cases import Call, Case, Entry, entries
from gpu_report import Report, verdict
from torch import Tensor

from mixpass.kernels.gpu.launch import gpu_of
from mixpass.kernels.gpu.settings import rivals

REPEATS = 15
MOST_ERROR = 1e-2  # of the norm; bf16's own rounding gives a few thousandths
HEAD_START = 4_000_000  # GPU cycles, in which the host queues the launches


def seconds(call: Call) -> float:
    """A call's median time by CUDA events, with a cold L2 cache and without the launch overhead."""
    if not torch.cuda.is_available():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    call()
    evictor = torch.empty(1 << 26, dtype=torch.int32)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, end in spans:
        evictor.max()
        torch.cuda._sleep(HEAD_START)
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3


def checked(result: Tensor, expected: Tensor) -> float:
    error = float((result[: len(expected)].float() - expected.float()).norm() / expected.float().norm())
    if not error <= MOST_ERROR:
        raise ArithmeticError(f"the result is WRONG, by {error:.2g} of its norm")
    return error


class Ceilings(NamedTuple):
    bytes: float  # a second, read and written
    flops: float

    def rates(self, case: Case, entry: Entry, taken: float) -> list[str]:
        copy, teraflops = 100 * case.bytes / taken / self.bytes, case.flops / taken / 1e12
        target = entry.target and verdict(copy if "copy" in entry.target.unit else teraflops, *entry.target)
        moved = f"{case.bytes / taken / 1e9:,.0f}", f"{copy:.0f}%"
        multiplied = f"{teraflops:,.0f}", f"{case.flops / taken / self.flops:.0%}"
        return [f"{taken * 1e6:,.0f}", *moved, *multiplied, target or ""]


RATES = "µs", "GB/s", "of copy", "TFLOPS", "of matmul", "target on an H100"


def _ceilings(report: Report, tiny: bool) -> Ceilings:
    """Measures and reports the GPU's copy and matmul rates, and makes it the default device."""
    torch.set_default_device("cpu" if tiny else "cuda")
    torch.manual_seed(0)
    side = 64 if tiny else 8192
    matrix, source = torch.randn(side, side, dtype=torch.bfloat16), torch.randn(4 * side * side)
    target = torch.empty_like(source)
    found = Ceilings(
        2 * source.nbytes / seconds(lambda: target.copy_(source)), 2 * side**3 / seconds(lambda: matrix @ matrix.T)
    )
    gpu = "No GPU" if tiny else f"{torch.cuda.get_device_name()}, {gpu_of(source.device).processors} SMs"
    stack = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    report.say(f"{gpu}; {stack}. Copy: {found.bytes / 1e9:,.0f} GB/s. bf16 matmul: {found.flops / 1e12:,.0f} TFLOPS.\n")
    return found


def _compared(report: Report, tiny: bool) -> Iterator[tuple[Entry, Case, Tensor]]:
    for entry, build in entries(tiny):
        if entry.compared:
            with report.attempt(entry.name):
                case = build()
                yield entry, case, case.expected()


def rates(report: Report, tiny: bool) -> None:
    ceilings = _ceilings(report, tiny)
    report.table("kernel", "error", *RATES)
    for entry, build in entries(tiny):
        with report.attempt(entry.name):
            case = build()
            error = checked(case.run(), case.expected())
            report.row(entry.name, f"{error:.1e}", *ceilings.rates(case, entry, seconds(case.run)))


def peers(report: Report, tiny: bool) -> None:
    _ceilings(report, tiny)
    names = ["SDPA", "FlashMLA", "FlexAttention"]  # the slowest to compile comes last
    if not importlib.util.find_spec("flash_mla"):
        names.remove("FlashMLA")
        report.say("FlashMLA is not installed.\n")
    report.table("kernel", "peer", "its µs", "mixpass µs", "times as fast")
    cases = [(entry, case, expected, seconds(case.run)) for entry, case, expected in _compared(report, tiny)]
    for name in names:
        for entry, case, expected, ours in cases:
            if name in case.peers:
                with report.attempt(f"{entry.name}: {name}", peer=True):
                    call = case.peers[name]()
                    checked(call(), expected)
                    theirs = seconds(call)
                    report.row(entry.name, name, f"{theirs * 1e6:,.0f}", f"{ours * 1e6:,.0f}", f"{theirs / ours:.2f}")


def tiles(report: Report, tiny: bool) -> None:
    ceilings = _ceilings(report, tiny)
    report.say("Each kernel's first row is the tile in use. `kernels/gpu/settings.py` chooses it.\n")
    report.table("kernel", "rows, keys, warps, stages", *RATES)
    for entry, case, expected in _compared(report, tiny):
        assert case.shape is not None
        runs = {tile: functools.partial(case.run, tile=tile) for tile in rivals(gpu_of(expected.device), case.shape)}
        with ThreadPoolExecutor(1 if tiny else len(runs)) as compilers:
            results = {tile: compilers.submit(run) for tile, run in runs.items()}
        for tile, run in runs.items():
            label = f"{tile.rows}, {tile.step}, {tile.warps}, {tile.stages}"
            with report.attempt(f"{entry.name}: {label}"):
                checked(results[tile].result(), expected)
                report.row(entry.name, label, *ceilings.rates(case, entry, seconds(run)))
