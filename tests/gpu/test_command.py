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

def waits_for_a_rehearsal(report, tiny):
    while not os.path.exists(report.path.parent / "rehearsed"):
        time.sleep(0.01)

def slow_to_compile(report, tiny):
    report.say("a figure")
    if not os.path.exists(cache := os.path.join(os.path.dirname(__file__), "rehearsed")):
        open(cache, "w").close()
        time.sleep(600)

def overruns(report, tiny):
    time.sleep(2.5)

def works(report, tiny):
    with report.attempt("a peer", peer=True):
        raise ImportError("absent")
"""
DRIVER = """
import pathlib, gpu
gpu.GRACE, gpu.REHEARSALS = 0.5, {"waits_for_a_rehearsal": ["slow_to_compile"]}
stages = {name: (f"stages.{name}", share) for name, share in shares.items()}
print(gpu.run(stages, seconds, gpu.Report.new(pathlib.Path.cwd()), tiny=True))
"""


def report_of(folder, seconds, **shares):
    (folder / "stages.py").write_text(STAGES)
    script = f"import sys; sys.path += {[str(BENCHMARKS), str(folder)]}; seconds, shares = {seconds, shares}" + DRIVER
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=folder, timeout=60)
    report = (folder / "report.md").read_text()
    assert output.stdout == f"{report}{report.count('| passed |') == len(shares)}\n"
    return report


@pytest.mark.skipif(
    Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"),
    reason="Triton 3.6's interpreter needs numpy below 2.4",
)
def test_every_stage_runs_at_tiny_sizes(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--tiny", "--out", tmp_path, "--seconds", "3000"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert done.returncode == 0, report + (tmp_path / "log.txt").read_text()
    assert report in done.stdout and report.count("| passed |") == 9
    assert report.count("| SDPA |") == report.count("| FlexAttention |") == 4
    for words in (
        "80% of copy: MISSED",
        "300 TFLOPS: MISSED",
        "400 TFLOPS: MISSED",
        "10x: MISSED",
        "split off",
        "MoE block",
        "ms without",
    ):
        assert words in report


def test_a_crash_a_hang_or_an_error_costs_only_its_own_stage(tmp_path):
    report = report_of(tmp_path, 12, crashes=1, hangs=1, errs=1, works=5)
    for line in "before the crash", r"| one part | FAILED: ValueError: a \| b |", "the next part":
        assert line in report.splitlines()
    for ending in "crashes: FAILED (exit status -6)", "hangs: OUT OF TIME", "errs: FAILED", "works: passed":
        assert ending in report


def test_a_stage_may_overrun_its_share_and_a_rehearsal_is_neither_reported_nor_waited_for(tmp_path):
    report = report_of(tmp_path, 20, overruns=5, waits_for_a_rehearsal=20, slow_to_compile=15)
    assert report.count("| passed |") == 3 and report.count("a figure") == 1


def test_a_stage_with_no_time_left_is_not_started(tmp_path):
    assert "| works | NO TIME LEFT |" in report_of(tmp_path, 0.1, works=1)
