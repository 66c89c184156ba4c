"""benchmarks/gpu.py, in the interpreter."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

pytest.importorskip("triton")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
STAGES = """
import os, subprocess, sys, time

def crashes(report, tiny):
    report.say("before the crash")
    os.abort()

def hangs(report, tiny):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])  # it holds our pipe open
    time.sleep(600)

def errs(report, tiny):
    with report.attempt("one part"):
        raise ValueError("a | b")
    report.say("the next part")

def works(report, tiny):
    with report.attempt("a peer", peer=True):
        raise ImportError("absent")
"""
DRIVER = """
import pathlib, gpu
gpu.GRACE = 0.5
stages = {name: (f"stages.{name}", 3 if name == "works" else 1) for name in ("crashes", "hangs", "errs", "works")}
print(gpu.run(stages, 9, gpu.Report.new(pathlib.Path.cwd()), tiny=True))
"""


@pytest.mark.skipif(
    Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"),
    reason="Triton 3.6's interpreter needs numpy below 2.4",
)
def test_every_stage_runs_at_tiny_sizes(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--tiny", "--out", tmp_path, "--seconds", "3000"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert done.returncode == 0, report + (tmp_path / "log.txt").read_text()
    assert report in done.stdout and report.count("| passed |") == 8
    assert report.count("| SDPA |") == report.count("| FlexAttention |") == 4
    for words in "80% of copy: MISSED", "300 TFLOPS: MISSED", "400 TFLOPS: MISSED", "10x: MISSED", "split off":
        assert words in report


def test_a_crash_a_hang_or_an_error_costs_only_its_own_stage(tmp_path):
    (tmp_path / "stages.py").write_text(STAGES)
    script = f"import sys; sys.path += {[str(BENCHMARKS), str(tmp_path)]}" + DRIVER
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, timeout=60)
    report = (tmp_path / "report.md").read_text()
    assert output.stdout == report + "False\n"
    for line in "before the crash", r"| one part | FAILED: ValueError: a \| b |", "the next part":
        assert line in report.splitlines()
    for ending in "crashes: FAILED (exit status -6)", "hangs: OUT OF TIME", "errs: FAILED", "works: passed":
        assert ending in report
