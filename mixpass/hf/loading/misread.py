"""Finds a model whose FP8 weights `from_pretrained` has dequantized with the wrong block size."""

from typing import Any

import torch
from torch import Tensor

from mixpass.errors import UnsupportedModelError
from mixpass.hf import transformers_private
from mixpass.hf.loading.checkpoint import (
    StoredWeight,
    mapped_reader,
    read_headers,
    stored_quantization,
    stored_weights,
    weight_files,
)
from mixpass.hf.loading.quantizer import sources_of
from mixpass.hf.loading.unloaded import folder_of
from mixpass.kernels import reference
from mixpass.kernels.weights import Packed, WeightFormat


def _guessed_block(weight: StoredWeight, block: tuple[int, ...]) -> tuple[int, ...] | None:
    """transformers divides each size by the number of scales. Gives that block if it is wrong, and raises no error."""
    if weight.scales is None or (weight.data.dtype, len(weight.data.shape), len(weight.scales.shape)) != (
        "F8_E4M3",
        2,
        2,
    ):
        return None
    sizes = list(zip(weight.data.shape, weight.scales.shape, block, strict=True))
    wrong = any(count > 1 and size != count * true for size, count, true in sizes)
    return tuple(size // count for size, count, _ in sizes) if wrong and not any(a % b for a, b, _ in sizes) else None


def _values(weight: StoredWeight, block: Any, dtype: torch.dtype) -> Tensor:
    codes, scales = map(mapped_reader(weight.headers), (header.key for header in weight.headers[:2]))
    return reference.dequantize(Packed(codes, scales, WeightFormat("e4m3", block, scales.dtype)), dtype).float()


def check_fp8_blocks(model: Any) -> None:
    try:
        folder = folder_of(model)
        if not (folder and (block := tuple(stored_quantization(folder).get("weight_block_size") or ()))):
            return
        stored = stored_weights(read_headers(map(str, weight_files(folder))))
    except ValueError:  # The files are no longer those that it was loaded from.
        return
    suspects = [weight for weight in stored if _guessed_block(weight, block)]
    for path, parts in sources_of(model, suspects, transformers_private.get_model_conversion_mapping(model)).items():
        held, source = model.get_parameter_or_buffer(path).detach(), parts[0][0]
        if type(held) is Tensor and not held.is_meta and held.itemsize > 1:
            held = held.flatten(0, -2)[: source.data.shape[0]].cpu()
            right, wrong = (_values(source, each, held.dtype) for each in (block, _guessed_block(source, block)))
            if held.shape == wrong.shape and 2 * held.float().dist(wrong) < held.float().dist(right):
                raise UnsupportedModelError(
                    f"{path} holds wrong values: transformers dequantized it with blocks other than the checkpoint's "
                    f"{list(block)}. Use mixpass.load, or load it within mixpass.hf.fp8_weights.true_block_sizes()"
                )
            return
