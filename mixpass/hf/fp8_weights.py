"""Block-wise FP8 weights for programs that load them with transformers. `mixpass.load` needs none of this."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from mixpass.hf import transformers_private


@contextmanager
def true_block_sizes() -> Iterator[None]:
    """Makes `from_pretrained` dequantize block-wise FP8 weights correctly, where it has no GPU with FP8.

    transformers divides a weight's size by the number of its scales to get the block's. If the last block is cut short,
    that fails, or gives wrong weights. Here the weight is padded to whole blocks first.
    """
    theirs = transformers_private.dequantize_one

    def padded(self: Any, weight: Tensor, scales: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        height, width = self.hf_quantizer.quantization_config.weight_block_size or (1, 1)
        rows, columns = weight.shape[-2:]
        if weight.dtype != torch.float8_e4m3fn or scales.shape[-2:] != (-(rows // -height), -(columns // -width)):
            return theirs(self, weight, scales, *args, **kwargs)
        whole = F.pad(weight.view(torch.uint8), (0, -columns % width, 0, -rows % height)).view(weight.dtype)
        return theirs(self, whole, scales, *args, **kwargs)[..., :rows, :columns].contiguous()

    with patch.object(transformers_private.Fp8Dequantize, theirs.__name__, padded):  # It offers no hook.
        yield
