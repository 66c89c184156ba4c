"""Packed checkpoints, and models with transformers' FP8 modules."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, replace_with_fp8_linear

from mixpass import ops
from tests import zoo
from tests.agreement import EXACT
from tests.hf.released import RELEASES, release
from tests.oracle import shared_model

ON_KERNELS = EXACT | {"backend": "cpu"}
# No size of the model is a multiple of these, and some are of their number of blocks, which hides a wrong block size.
BLOCK = (28, 20)
FP8 = hf.FineGrainedFP8Config(weight_block_size=BLOCK)


def quantize_(weight):
    """Returns the FP8 weight and its scales, and leaves in `weight` what they stand for."""
    quantized, scales = torch.empty_like(weight, dtype=torch.float8_e4m3fn), []
    for top in range(0, weight.shape[0], BLOCK[0]):
        scales.append([])
        for left in range(0, weight.shape[1], BLOCK[1]):
            at = slice(top, top + BLOCK[0]), slice(left, left + BLOCK[1])
            scales[-1].append(scale := weight[at].abs().max() / 448)
            quantized[at] = weight[at] / scale
            weight[at] = quantized[at].float() * scale
    return quantized, torch.tensor(scales)


def experts_layer(**overrides):
    return zoo.build("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0, attention_bias=True, **overrides)


@torch.no_grad()
def as_on_a_gpu(oracle):
    """With transformers' FP8 modules, whose kernels need a GPU. The oracle gets the same weights in fp32."""
    model = replace_with_fp8_linear(copy.deepcopy(oracle), ["lm_head"], FP8, pre_quantized=True)
    for path, module in model.named_modules():
        plain, tensors = oracle.get_submodule(path), {}
        if isinstance(module, FP8Linear):
            tensors["weight"], tensors["weight_scale_inv"] = quantize_(plain.weight)
            module.bias = plain.bias
        if isinstance(module, FP8Experts):
            for name, parts in ("gate_up_proj", 2), ("down_proj", 1):
                subgraphs = [quantize_(part) for expert in getattr(plain, name) for part in expert.chunk(parts)]
                weight, scales = (
                    torch.cat(kind).unflatten(0, (module.num_experts, -1)) for kind in zip(*subgraphs, strict=True)
                )
                tensors |= {name: weight, f"{name}_scale_inv": scales}
        for name, tensor in tensors.items():
            setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False))
    return model.eval()


def write(tmp_path, kind):
    family, pack, config = RELEASES[kind]
    if family not in zoo.NAMES:
        pytest.skip(f"this transformers has no {family}")
    return tmp_path / "packed", release(shared_model(family), tmp_path / "packed", pack, config)


class Widenings(TorchDispatchMode):
    """The shapes of the real weights that are widened."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if function is ops.dequantize:
            self.shapes.append(tuple(out.shape))
        return out
