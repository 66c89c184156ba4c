"""Runs tests or a script on a simulated GPU, or counts a step's launches: python -m tests.simulator"""

import argparse
import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

KERNELS = ["tests/kernels", "-k", "(triton or launchers) and not two_gigabytes"]
REQUESTS = [
    "tests/gpu/test_on_device.py",
    "tests/gpu/test_graphs.py",
    "tests/hf/test_hub_kernels.py",
    "tests/simulator",
]


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--gpu", type=int, default=90, help="the compute capability (default: 90)")
    parser.add_argument("--stage", choices=["ttir", "ttgir"], default="ttir", help="the IR that is executed")
    commands = parser.add_subparsers(dest="command", help="default: the kernels' tests, and then the requests'")
    commands.add_parser("kernels", help="the kernels' tests; further arguments go to pytest")
    commands.add_parser("requests", help="the tests of whole requests and of graphs; likewise")
    commands.add_parser("pytest", help="pytest with the arguments that follow")
    commands.add_parser("run", help="the script that follows, with its arguments")
    count = commands.add_parser("count", help="the launches, host calls and waits of a step, as JSON")
    count.add_argument("--list", action="store_true", help="name each of them too")
    count.add_argument("--no-graphs", action="store_true")
    return parser


def _run(options, others):
    import pytest

    if options.command == "run":
        sys.argv = others
        runpy.run_path(others[0], run_name="__main__")
        return 0
    if options.command == "count":
        from tests.simulator.count import count

        print(json.dumps(count(options.list, **{"cuda_graphs": False} if options.no_graphs else {}), indent=2))
        return 0
    suites = {None: [KERNELS, REQUESTS], "kernels": [KERNELS], "requests": [REQUESTS], "pytest": [[]]}[options.command]
    return max(pytest.main([*suite, "-o", "python_files=test_*.py check_*.py", *others]) for suite in suites)


def main():
    parser = _parser()
    options, others = parser.parse_known_args()
    if options.command == "count" and others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if options.command == "run" and not others:
        parser.error("run needs a script")
    # These are read on import. Inductor's code for this GPU must not reach the cache of a real one.
    os.environ.update(TRITON_INTERPRET="0", HF_HUB_OFFLINE="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(tempfile.gettempdir(), f"mixpass_simulator_{os.getuid()}"))
    try:
        from tests.simulator.gpu import TARGETS, simulated
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. The simulator needs Python 3.12 and: pip install -e ".[simulator]"')
    if options.gpu not in TARGETS:
        parser.error(f"--gpu must be one of {', '.join(map(str, TARGETS))}")
    with simulated(options.gpu, options.stage) as session:
        status = _run(options, others)
    if session.launches:
        print(f"{session.launches} launches ran, {session.races_unchecked} unchecked for races", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
