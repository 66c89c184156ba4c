"""The stages of `gpu.py` that run tests: those that use a GPU where there is one."""

import importlib.util
import os
from collections import Counter
from typing import Any

import pytest
from gpu_report import Report

MOST_WORKERS, MOST_LISTED = 14, 15
ENGINE = [
    "tests/gpu/test_on_device.py",
    "tests/gpu/test_graphs.py",
    "tests/test_families.py::test_sparse_family_on_triton",
    "tests/runtime/test_inputs.py",
]
KERNELS = [f"tests/kernels/test_{name}.py" for name in ("decode", "prefill", "cache", "index_scores", "linear")]
KERNELS += ["tests/kernels/test_fused_experts.py", "tests/kernels/gpu/test_router.py"]
KERNELS += ["tests/kernels/test_packed.py", "tests/kernels/gpu/test_launchers.py", "tests/kernels/gpu/test_settings.py"]


class Tally:
    """A pytest plugin that reports each failure at once."""

    def __init__(self, report: Report) -> None:
        self.report, self.counts = report, Counter[str]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed and self.counts["failed"] <= MOST_LISTED:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.report.fail(report.nodeid, crash.message if crash else report.longrepr)


def _run(report: Report, tiny: bool, *selection: str) -> None:
    tally = Tally(report)
    # Most of the time goes into compiling, on the CPU.
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    parallel = [] if tiny or not importlib.util.find_spec("xdist") else ["-n", str(workers), "--dist", "worksteal"]
    report.table("tests", "result")
    status = pytest.main([*selection, *parallel, "-q", "--tb=short", "--show-capture=no", "--capture=sys"], [tally])
    report.row("all that ran", ", ".join(f"{count} {outcome}" for outcome, count in tally.counts.items()))
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or not tally.counts:
        report.fail("pytest", pytest.ExitCode(status).name)


def engine(report: Report, tiny: bool) -> None:
    _run(report, tiny, *(ENGINE[-1:] if tiny else ENGINE))


def kernels(report: Report, tiny: bool) -> None:
    _run(report, tiny, *KERNELS, "-k", "triton and no_rows" if tiny else "triton or launchers or settings")
