"""The operators of `torch.ops.mixpass`. They are for inference, and have no gradients."""

from mixpass.ops.attention import split_attention
from mixpass.ops.matmul import dense_matmul, dequantize, fused_experts, routed_matmul
from mixpass.ops.stateless import latent_attention

__all__ = ["dense_matmul", "dequantize", "fused_experts", "latent_attention", "routed_matmul", "split_attention"]
