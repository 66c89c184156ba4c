"""The operators of `torch.ops.mixpass`. They are for inference, and have no gradients."""

from mixpass.ops.attention import latent_attention, split_attention
from mixpass.ops.library import FAKES, define, rows_dense
from mixpass.ops.matmul import dense_matmul, dequantize, fused_experts, routed_matmul

__all__ = [
    "FAKES",
    "define",
    "dense_matmul",
    "dequantize",
    "fused_experts",
    "latent_attention",
    "routed_matmul",
    "rows_dense",
    "split_attention",
]
