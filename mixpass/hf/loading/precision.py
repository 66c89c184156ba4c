"""Which format each weight gets from `weights="int4"` or `"int8"`. `docs/weights.md` has the measurements."""

import re
from typing import Any

import torch
from torch import nn

from mixpass.hf.packed.modules import holds_experts
from mixpass.kernels.weights import GROUP, PLAIN, WeightFormat

INTEGER_CODES = {"int4": "uint4b8", "int8": "uint8b128"}
# Attention absorbs its up-projection, and so needs it plain. The others choose among experts or keys.
STAYS_PLAIN = re.compile(r"\.(kv_b_proj|weights_proj|gate|router)(\.|$)")
ATTENTION = re.compile(r"attn|attention")


class Precision:
    def __init__(self, model: Any, weights: str, dtype: torch.dtype) -> None:
        self._codes, self._dtype = INTEGER_CODES[weights], dtype
        self._head, self._decoder = model.get_output_embeddings(), set(model.get_decoder().modules())
        self._hidden_size = model.config.get_text_config().hidden_size
        self._in_fp32 = model._keep_in_fp32_modules_strict or ()

    def format_for(self, path: str, module: nn.Module, weight: torch.Tensor) -> WeightFormat:
        """`path` is the weight's. A subclass of Linear with a forward of its own would only widen it again."""
        multiplied = holds_experts(module) or type(module).forward is nn.Linear.forward
        wanted = module is self._head or module in self._decoder
        protected = STAYS_PLAIN.search(path) or any(f".{name}." in f".{path}." for name in self._in_fp32)
        if not (multiplied and wanted) or protected or weight.shape[-1] % GROUP:
            return PLAIN
        # All that a latent or an indexer knows passes through these few outputs.
        narrow = ATTENTION.search(path) and weight.shape[-2] < self._hidden_size
        codes = INTEGER_CODES["int8"] if narrow or module is self._head else self._codes
        # fp16 scales would underflow on small weights.
        return WeightFormat(codes, (1, GROUP), torch.float32 if self._dtype == torch.float32 else torch.bfloat16)
