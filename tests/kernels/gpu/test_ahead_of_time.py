"""Compiles the launchers' own launches for each card. benchmarks/triton_resources.py alone covers every size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mixpass.kernels.gpu import settings

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "triton_resources.py"
KERNELS = {
    "write": ["write_cache"],
    "read": ["read_cache"],
    "decode": ["decode", "merge"],
    "decode-top-k": ["decode", "merge"],
    "prefill": ["prefill"],
    "prefill-top-k": ["prefill"],
    "prefill-expanded": ["prefill"],
    "index": ["index_scores"],
    # Two tiles, for a weight and for its transpose.
    "experts": ["group_rows", *["linear", "sum_parts", "linear"] * 2],
    "moe-fp8": ["group_rows", "linear", "linear", "linear", "linear", "sum_experts"],
    "moe-fp4": ["group_rows", "linear", "linear", "linear", "linear", "sum_experts"],
    "dense-int4": ["linear", "sum_parts", "linear"],
    "joined": ["linear"],
    "router": ["router"],
    "dequantize-fp4": ["dequantize"],
    "checksum": ["checksum"],
}


@pytest.mark.parametrize(
    ("card", "size", "types", "operations", "dots"),
    [
        (
            settings.H100,
            "v3",
            "bf16/fp8",
            ["write", "read", "decode-top-k", "prefill-top-k", "experts", "moe-fp8"],
            "wgmma",
        ),
        (settings.H100, "v2-lite", "bf16/fp8", ["decode", "dequantize-fp4", "checksum"], "mma.sync"),
        (settings.H100, "dots3-window", "bf16/fp8", ["decode"], "mma.sync"),
        (settings.H100, "indexer", "fp32/fp8", ["index"], "wgmma"),
        (settings.B200, "minicpm", "bf16/fp8", ["decode", "prefill-expanded"], "tcgen05.mma"),
        (settings.B200, "v3", "bf16", ["moe-fp4"], "tcgen05.mma"),
        (settings.A100, "v4-flash", "bf16/fp8", ["write", "decode-top-k"], "mma.sync"),
        (settings.A100, "v2-lite", "bf16", ["dense-int4"], "mma.sync"),
        (settings.RTX_4090, "glm-lite", "fp16/fp8", ["prefill-expanded"], "mma.sync"),
        (settings.RTX_5090, "v3", "bf16/fp8", ["decode", "router", "joined"], "mma.sync"),
        (settings.H100, "no-rope", "fp32", ["decode", "prefill"], "none"),  # so no tf32
    ],
    ids=[
        "sm_90",
        "few-heads",
        "rank-1024",
        "indexer",
        "sm_100",
        "sm_100-fp4",
        "sm_80",
        "sm_80-int4",
        "sm_89",
        "sm_120",
        "fp32",
    ],
)
def test_kernels_compile_once_and_fit_the_card(card, size, types, operations, dots):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    options = ["--json", "--gpus", str(card.capability), "--sizes", size, "--types", types, "--operations"]
    report = subprocess.check_output([sys.executable, SCRIPT, *options, *operations], env=environment, text=True)
    kernels = [json.loads(line) for line in report.splitlines()]
    # The script runs steps of many lengths, list widths, batches and alignments, and lists each kernel compiled.
    assert [kernel["kernel"] for kernel in kernels] == [name for operation in operations for name in KERNELS[operation]]
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= card.shared_bytes, kernel
        if kernel["kernel"] in ("decode", "prefill", "index_scores"):
            pipelined = types != "fp32" and size != "dots3-window"
            assert (kernel["tensor_core"], kernel["async_loads"]) == (dots, pipelined), kernel
    linears = [(kernel["tensor_core"], kernel["async_loads"]) for kernel in kernels if kernel["kernel"] == "linear"]
    # The tiles for few rows and for many take turns. Joined weights have only the first.
    assert linears == [(dots if at % 2 else "mma.sync", True) for at in range(len(linears))]
