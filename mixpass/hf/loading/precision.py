"""Which format each weight gets from `weights="int4"` or `"int8"`, by its role. `docs/weights.md` has the reasons."""

import re
from typing import Any

import torch
from torch import nn

from mixpass.hf.packed.modules import holds_experts
from mixpass.hf.transformers_private import modules_kept_in_fp32
from mixpass.kernels.weights import GROUP, PLAIN, WeightFormat

INTEGER_CODES = {"int4": "uint4b8", "int8": "uint8b128"}
# Attention absorbs its up-projection, and so needs it plain. The others choose among experts or keys.
STAYS_PLAIN = re.compile(r"\.(kv_b_proj|weights_proj|gate|router)(\.|$)")
# Attention keeps 8 bits, since all that the cache holds passes through its latents, compressors and indexers.
ATTENTION = re.compile(r"(attn|attention)\.")
# The exceptions are its large matrices, which make or read the heads: queries, keys, values, output gates and outputs.
PER_HEAD = re.compile(r"(attn|attention)(\.\d+)?\.(q|q_b|q_gate|k|v|g|gate|o|o_b)_proj\.")


class Precision:
    def __init__(self, model: Any, weights: str, dtype: torch.dtype) -> None:
        self._codes, self._dtype = INTEGER_CODES[weights], dtype
        self._head, self._decoder = model.get_output_embeddings(), set(model.get_decoder().modules())
        self._in_fp32 = modules_kept_in_fp32(model) or ()

    def format_for(self, path: str, module: nn.Module, weight: torch.Tensor) -> WeightFormat:
        """The format of the weight at `path`. A Linear with its own forward stays plain, as it would dequantize it."""
        multiplied = holds_experts(module) or type(module).forward is nn.Linear.forward
        wanted = module is self._head or module in self._decoder
        protected = STAYS_PLAIN.search(path) or any(f".{name}." in f".{path}." for name in self._in_fp32)
        if not (multiplied and wanted) or protected or weight.shape[-1] % GROUP:
            return PLAIN
        sensitive = module is self._head or (ATTENTION.search(path) and not PER_HEAD.search(path))
        codes = INTEGER_CODES["int8"] if sensitive else self._codes
        # fp16 scales would underflow on small weights.
        return WeightFormat(codes, (1, GROUP), torch.float32 if self._dtype == torch.float32 else torch.bfloat16)
