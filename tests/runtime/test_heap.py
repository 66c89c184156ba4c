import os
import platform
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests import oracle

LAYERS = """
import resource, torch
from mixpass.runtime.execution.heap import keep_freed_memory

def faults():
    for layer in range(12):
        if layer == 4:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [bytearray(6 << 20) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(faults())
keep_freed_memory()
print(faults())
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="it is about glibc's malloc"
)
def test_later_layers_fault_in_no_memory():
    without, with_it = map(int, subprocess.check_output([sys.executable, "-c", LAYERS]).split())
    assert with_it < without / 10


def test_compile_asks_for_it(monkeypatch):
    monkeypatch.setattr("mixpass.runtime.execution.runner.keep_freed_memory", keep := Mock())
    oracle.exact(oracle.one_layer())
    keep.assert_called_once()
