"""The Triton kernels as an `interface.Backend`. Most dense layers with plain weights are left to cuBLAS."""

from mixpass.kernels.gpu.checksum import checksum
from mixpass.kernels.gpu.decode import decode
from mixpass.kernels.gpu.dequantize import dequantize
from mixpass.kernels.gpu.fused_experts import fused_experts
from mixpass.kernels.gpu.index_scores import index_scores
from mixpass.kernels.gpu.linear import head_linear, linears, routed_linear
from mixpass.kernels.gpu.prefill import prefill
from mixpass.kernels.gpu.read_cache import read_cache
from mixpass.kernels.gpu.router import choose_experts
from mixpass.kernels.gpu.write_cache import write_cache

__all__ = [
    "checksum",
    "choose_experts",
    "decode",
    "dequantize",
    "fused_experts",
    "head_linear",
    "index_scores",
    "linears",
    "prefill",
    "read_cache",
    "routed_linear",
    "write_cache",
]
