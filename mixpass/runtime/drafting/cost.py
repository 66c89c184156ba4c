"""A roofline estimate of a decode step's time, from the model's shapes. It reads no clock, so all ranks agree on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

# By device: the bytes that it reads in a second, and the rows at which a matmul computes for as long as it reads.
ROOFLINES = {"cpu": (30e9, 5), "cuda": (2e12, 64)}
# Host work and kernel launches, which outweigh the rest in a small model.
STEP_SECONDS, LAYER_SECONDS, ROW_SECONDS = 1e-4, 1e-4, 3e-5
UNREPLAYED_LAYER_SECONDS = 5e-4  # the Python that a CUDA graph or a CPU replay would have saved
TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "moe_topk")
INDEXER_SHARE = 1 / 16  # what scoring a key for top-k attention costs, of attending to it


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """All times are nominal seconds. Only their ratios are used."""

    overhead: float
    dense: float  # to read the weights that every row shares
    experts: float  # to read all routed experts
    routed_share: float  # of the experts, that one row reads
    ridge_rows: float
    per_key: float  # for one row to attend to one cached token, in all layers
    top_keys: float = math.inf
    unreplayed: Callable[[int, int], float] = lambda requests, rows: 0.0  # what a step too large to replay adds

    @classmethod
    def of(cls, runner: Any) -> Self:
        config = runner.model.config.get_text_config()
        sizes = vars(config)  # An attribute that differs by layer raises when read. Its general value serves here.
        top_k = next((sizes[name] for name in TOP_K_NAMES if sizes.get(name)), None)
        bandwidth, ridge_rows = ROOFLINES.get(runner.device.type, ROOFLINES["cpu"])
        decoder, head = runner.model.get_decoder(), runner.model.get_output_embeddings()
        tables = {
            id(each) for part in decoder.modules() if isinstance(part, nn.Embedding) for each in part.parameters()
        }
        dense = experts = routed = 0.0
        for weight in [*(each for each in decoder.parameters() if id(each) not in tables), *head.parameters()]:
            seconds = weight.numel() * weight.element_size() / bandwidth  # of the whole weight, if it is sharded
            if weight.ndim > 2 and top_k:
                experts, routed = experts + seconds, routed + seconds * min(1, top_k / len(weight))
            else:
                dense += seconds

        def unreplayed(requests: int, rows: int) -> float:
            missed = runner.graphs is not None and not runner.graphs.recorder.covers(requests, rows)
            return float(missed * UNREPLAYED_LAYER_SECONDS * config.num_hidden_layers)

        # Every head multiplies each cached value twice: as a key, and as a value.
        per_key = 2 * sizes.get("num_attention_heads", 16) * runner.cache_bytes_per_token / bandwidth / ridge_rows
        return cls(
            overhead=STEP_SECONDS + LAYER_SECONDS * config.num_hidden_layers,
            dense=dense,
            experts=experts,
            routed_share=routed / experts if experts else 0.0,
            ridge_rows=ridge_rows,
            per_key=per_key,
            top_keys=sizes.get("index_topk") or math.inf,
            unreplayed=unreplayed,
        )

    def matmuls(self, rows: int) -> float:
        """A step of so many rows, less its attention. Reading and computing overlap, though not perfectly."""
        touched = 1 - (1 - self.routed_share) ** rows
        dense = self.dense * math.hypot(1, rows / self.ridge_rows)
        experts = self.experts * math.hypot(touched, rows * self.routed_share / self.ridge_rows)
        return self.overhead + rows * ROW_SECONDS + dense + experts

    def attention(self, length: int) -> float:
        """One row's, after `length` tokens."""
        attended = min(length, self.top_keys)
        return self.per_key * (attended + INDEXER_SHARE * (length - attended))
