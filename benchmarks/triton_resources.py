"""Compiles the Triton kernels for each kind of GPU, with none at hand, and prints what the compiler made of them.

The launchers themselves run, on meta tensors, and Triton's JIT compiles what they ask for instead of starting it.
Meta tensors hold no data, so a launcher that waited for the device would fail here.
The exit status is 1 if a kernel spills registers or needs more shared memory than its GPU has.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from mixpass.kernels.gpu import backend, linear, settings
from mixpass.kernels.gpu.launch import gpu_of
from mixpass.kernels.interface import PagedKeys, Rows, WorkspaceKeys
from mixpass.kernels.layout import FP8, CacheLayout, CompactLayout, Layout
from mixpass.kernels.router import Router
from mixpass.kernels.weights import Packed, Weight, WeightFormat

SIZES = {  # heads, rank, rope, nope, value
    "v2-lite": (16, 512, 64, 128, 128),
    "glm-lite": (20, 512, 64, 192, 256),
    "minicpm": (40, 256, 32, 64, 64),
    "kimi": (64, 512, 64, 128, 128),
    "v3": (128, 512, 64, 128, 128),
    "dots3-window": (64, 1024, 64, 192, 128),
    "v4-flash": (64, 512, 0, 128, 128),
    "v4-pro": (128, 512, 0, 128, 128),
    "trained": (9, 256, 128, 32, 64),
    "tiny": (4, 32, 8, 16, 20),
    "no-rope": (4, 56, 0, 16, 20),
    "tiny-v4": (4, 32, 0, 16, 20),
    "indexer": (64, 128, 0, 0, 0),
    "indexer-32": (32, 128, 0, 0, 0),
    "indexer-tiny": (16, 16, 0, 0, 0),
}
# Ordinary attention: KV heads, and the cap on its scores. Its value is the latent, and its key the rope key.
ORDINARY = {"granite": (8, 0.0), "llama": (8, 0.0), "gemma": (8, 50.0)}
SIZES |= {"granite": (16, 64, 64, 0, 64), "llama": (32, 128, 128, 0, 128), "gemma": (16, 256, 256, 0, 256)}
TAILS = {"v4-flash": 64, "v4-pro": 64, "tiny-v4": 8}  # of the sizes whose fp8 cache is compact
ATTENTION = ["decode", "decode-top-k", "prefill", "prefill-top-k", "prefill-expanded"]
WEIGHTS = {"v2-lite": (64, 2048, 1408), "v3": (256, 4096, 7168), "tiny": (3, 280, 200)}  # experts, outputs, inputs
TOP_K = 6
FORMATS = {
    "fp8": WeightFormat("e4m3", (128, 128), torch.float32, parts=2),
    "fp8-e8m0": WeightFormat("e4m3", (128, 128), torch.float8_e8m0fnu),
    "fp8-odd": WeightFormat("e4m3", (28, 20), torch.float32),
    "fp4": WeightFormat("e2m1", (1, 32), torch.float8_e8m0fnu),
    "int4": WeightFormat("uint4b8", (1, 32), torch.bfloat16),
    "int4-128": WeightFormat("uint4b8", (1, 128), torch.float16),
    "int8": WeightFormat("uint8b128", (1, 32), torch.bfloat16),
    "int8-row": WeightFormat("int8", (1, 2**20), torch.float32),
}
ON_WEIGHTS = [
    f"{kernel}-{name}" for kernel, name in product(("dense", "joined", "experts", "moe", "dequantize"), FORMATS)
]
ON_WEIGHTS += ["joined", "experts", "moe", "router", "checksum"]
OPERATIONS = ["write", "read", *ATTENTION, "index", *ON_WEIGHTS]
TYPES = {  # of the activations and of the cache
    "bf16/fp8": (torch.bfloat16, FP8),
    "fp16/fp8": (torch.float16, FP8),
    "fp32/fp8": (torch.float32, FP8),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32": (torch.float32, torch.float32),
}
# Requests, tokens in each, length, and rows before them in the step. They make integers 1, odd and multiples of 16.
STEPS = [(2, 1, 4096, 0), (1, 1, 1, 1), (3, 2, 1001, 3), (16, 16, 32768, 16), (257, 1, 17, 5)]
HEADINGS = "sm", "size", "types", "operation", "kernel", "registers", "spilled", "shared", "dots", "async", "loop"
HEADINGS += ("a key",)
ROW = "{:4}{:13}{:9}{:21}{:14}{:>9}{:>8}{:>8} {:12}{:6}{:>4}{:>7}"


@contextmanager
def compiling_for(gpu: settings.GPU) -> Iterator[list[CompiledKernel]]:
    """Gives the distinct kernels that the launches inside need."""
    kernels: list[CompiledKernel] = []
    run = triton.JITFunction.run

    def compile_only(function: triton.JITFunction, *arguments: object, warmup: bool, **options: object) -> None:
        kernel = run(function, *arguments, warmup=True, **options)
        if kernel not in kernels:
            kernels.append(kernel)

    driver = SimpleNamespace(
        get_current_device=lambda: gpu.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )
    properties = SimpleNamespace(
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        multi_processor_count=gpu.processors,
        shared_memory_per_block_optin=gpu.shared_bytes,
    )
    triton.runtime.driver.set_active(driver)
    gpu_of.cache_clear()
    linear.compiled.clear()
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(torch.cuda, "get_device_properties", lambda device: properties),
    ):
        yield kernels


def applies(operation: str, size: str) -> bool:
    if operation in ON_WEIGHTS:
        return size in WEIGHTS
    if size.startswith("indexer"):
        return operation in ("write", "index")
    return operation != "index" and not (size in TAILS | ORDINARY and operation == "prefill-expanded")


def call(operation: str, size: str, types: str, requests: int, queries: int, length: int, skipped: int) -> None:
    (heads, rank, rope, nope, value), (dtype, cache_dtype) = SIZES[size], TYPES[types]
    latents, softcap = ORDINARY.get(size, (1, 0.0))
    layout: Layout = CacheLayout(rank, rope, cache_dtype, latents)
    if layout.quantized and size in TAILS:
        layout = CompactLayout(rank, TAILS[size], 64)
    cache, tokens = layout.allocate(requests * length, "meta"), requests * queries

    def tail(rows: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty(skipped + rows, *shape, dtype=dtype, device="meta")[skipped:]

    indices = tail(tokens, min(length, 2048)) if operation.endswith("top-k") else None
    rows = Rows(tail(requests + 1), tail(requests), queries, length, skipped, indices)
    query = tail(heads, tokens, 0 if size in ORDINARY else rank, dtype=dtype).transpose(0, 1)
    query_nope, query_rope = tail(tokens, heads, nope + rope, dtype=dtype).split([nope, rope], dim=2)
    latent, rope_key = tail(length, latents, rank + rope, dtype=layout.workspace_dtype).split([rank, rope], dim=2)
    rope_key = rope_key.squeeze(1)
    paged = PagedKeys(cache, layout, tail(requests, length // 64 + 1), 64)
    match operation:
        case "write":
            written = (tail(tokens * latents, width, dtype=dtype) for width in (rank, rope))
            backend.write_cache(cache, layout, *written, tail(tokens))
        case "read":
            backend.read_cache(cache, layout, tail(tokens))
        case "decode" | "decode-top-k":
            backend.decode(query, query_rope, paged, rows, 1, softcap)
        case "index":
            weights = tail(tokens, heads, dtype=torch.float32)
            backend.index_scores(query, weights, paged, tail(tokens), tail(tokens), length)
        case "prefill" | "prefill-top-k":
            backend.prefill(query, query_rope, WorkspaceKeys(latent, rope_key, None, tail(requests)), rows, 1, softcap)
        case "prefill-expanded":
            some = max(1, heads - skipped)  # a long context is expanded a few heads at a time
            keys, values = tail(length, some, nope + value, dtype=dtype).split([nope, value], dim=2)
            held = WorkspaceKeys(keys, rope_key, values, tail(requests))
            backend.prefill(query_nope[:, :some], query_rope[:, :some], held, rows, 1)


def call_on_weights(
    operation: str, size: str, types: str, requests: int, queries: int, length: int, skipped: int
) -> None:
    (kernel, _, name), (count, outputs, inputs), (dtype, _) = operation.partition("-"), WEIGHTS[size], TYPES[types]
    rows = (requests * queries) ** 2  # enough for the large tile of any weight

    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def stack(outputs: int, inputs: int) -> Weight:
        if not name:
            return empty(count, outputs, inputs)
        form = FORMATS[name]
        codes = empty(count, outputs, inputs // form.per_byte, dtype=torch.uint8)
        return Packed(codes, empty(count, *form.scale_shape(outputs, inputs), dtype=form.scale_dtype), form)

    x, experts = empty(skipped + rows, inputs)[skipped:], empty(skipped + rows, dtype=torch.long)[skipped:]
    weight = stack(outputs, inputs)
    if kernel == "checksum":
        backend.checksum(empty(outputs * inputs, dtype=torch.int32))
    elif kernel == "router":
        router = Router(min(TOP_K, count), "sigmoid", *(8, 4, 2) * (count > 8), epsilon=1e-20)
        backend.choose_experts(empty(rows, count, dtype=torch.float32), empty(count), router, torch.float32)
    elif kernel == "joined":
        weights = [stack(each, inputs).expert(0) if name else empty(each, inputs) for each in (outputs, outputs // 2)]
        backend.linears(x[: settings.FEW_ROWS], weights, [None, empty(outputs // 2)])
    elif kernel == "moe":
        ids, routing = (empty(skipped + rows, TOP_K, dtype=each)[skipped:] for each in (torch.long, torch.float32))
        backend.fused_experts(x, ids, routing, weight, stack(inputs, outputs // 2), "silu", 10.0)
    elif not name:
        for matrix in weight, stack(inputs, outputs).mT:
            backend.routed_linear(x, matrix, experts)
    elif kernel == "dense":
        backend.linears(x, [weight.expert(0)], [empty(outputs)])
    elif kernel == "experts":
        backend.routed_linear(x, weight, experts)
    else:
        backend.dequantize(weight, dtype)


@dataclass(frozen=True)
class Resources:
    kernel: str
    registers: int
    spilled: int  # bytes
    shared: int  # bytes
    tensor_core: str
    async_loads: bool  # 128-bit copies to shared memory, which overlap the arithmetic
    loop: int  # instructions in the longest loop
    per_key: int  # of those, summed over the warps


def resources(kernel: CompiledKernel) -> Resources:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], capture_output=True, text=True, check=True
        ).stdout
    used = {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", usage)}
    labels = dict(re.findall(r"(\.L_x_\d+):\s+/\*(\w+)\*/", code))
    jumps = re.findall(r"/\*(\w+)\*/.*BRA.*(\.L_x_\d+)", code[: code.rindex("EXIT")])
    loop = max((int(place, 16) - int(labels[label], 16) for place, label in jumps), default=0)
    ptx, loop = kernel.asm["ptx"], max(loop, 0) // 16
    (tile,) = (each for each in kernel.src.constants.values() if isinstance(each, settings.LaunchSettings))
    keys = {"decode_kernel": tile.step, "prefill_kernel": tile.step, "index_scores_kernel": tile.columns}.get(
        kernel.name
    )
    return Resources(
        kernel.name.removesuffix("_kernel"),
        used["REG"],
        used["STACK"] + used["LOCAL"],
        kernel.metadata.shared,
        next((name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in ptx), "none"),
        "cp.async.cg" in ptx,
        loop,
        loop * tile.warps // keys if keys else 0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, choices=settings.TARGETS, default=settings.TARGETS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["bf16/fp8"])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each kernel")
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    if not options.json:
        print(ROW.format(*HEADINGS))
    unfit = 0
    for capability, size, types, operation in product(options.gpus, options.sizes, options.types, options.operations):
        if not applies(operation, size):
            continue
        with compiling_for(settings.TARGETS[capability]) as kernels:
            for step in STEPS:
                (call_on_weights if operation in ON_WEIGHTS else call)(operation, size, types, *step)
        for used in map(resources, kernels):
            row = {"gpu": capability, "size": size, "types": types, "operation": operation, **asdict(used)}
            print(json.dumps(row) if options.json else ROW.format(*map(str, row.values())), flush=True)
            unfit += used.spilled > 0 or used.shared > settings.TARGETS[capability].shared_bytes
    if unfit:
        raise SystemExit(f"{unfit} kernels spill or exceed their GPU's shared memory")


if __name__ == "__main__":
    main()
