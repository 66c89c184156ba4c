"""Writes DeepSeek-V2-Lite as it was released, with random weights: python benchmarks/released.py FOLDER [LAYERS]

All 27 layers take 31 GB. With fewer, the vocabulary shrinks in step, so that the head keeps its share of a step.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DeepseekV2Config

LAYERS = 27
STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def v2_lite_config(layers: int = LAYERS) -> Any:
    sizes = {"vocab_size": 102400 * layers // LAYERS // 256 * 256, "hidden_size": 2048, "intermediate_size": 10944}
    experts = {"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
    routing = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    attention = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512}
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0}
    rope |= {"mscale": 0.707, "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096}
    rest = {"max_position_embeddings": 163840, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    rest |= {"architectures": ["DeepseekV2ForCausalLM"], "dtype": torch.bfloat16, "rope_parameters": rope}
    return DeepseekV2Config(num_hidden_layers=layers, **sizes, **experts, **routing, **attention, **heads, **rest)


def _shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each key of the checkpoint with its shape. The release stores each expert apart."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    for name, weight in weights.items():
        stem, _, last = name.rpartition(".")
        if last not in STACKED:
            yield name, weight.shape
        for part in STACKED.get(last, ()):
            for expert in range(len(weight)):
                yield f"{stem}.{expert}.{part}.weight", (weight.shape[1] // len(STACKED[last]), weight.shape[2])


def _prediction_layer(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The keys and shapes of a prediction layer as V3 stores it: one more layer, and its input projection."""
    last, after = (f"model.layers.{config.num_hidden_layers - back}." for back in (1, 0))
    yield from ((name.replace(last, after), shape) for name, shape in _shapes(config) if name.startswith(last))
    yield from ((f"{after}{name}.weight", (config.hidden_size,)) for name in ("enorm", "hnorm", "shared_head.norm"))
    yield f"{after}eh_proj.weight", (config.hidden_size, 2 * config.hidden_size)


def write(folder: Path, layers: int = LAYERS, predicts: bool = False, **changes: Any) -> Path:
    config, shards = v2_lite_config(layers), defaultdict(dict)
    config.update(changes)
    config.save_pretrained(folder)
    for name, shape in (*_shapes(config), *(_prediction_layer(config) if predicts else ())):
        shard = int(name.split(".")[2]) + 1 if ".layers." in name else 0
        shards[f"model-{shard + 1:05}-of-{layers + 1 + predicts:05}.safetensors"][name] = shape
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(2 * config.vocab_size * config.hidden_size + (1 << 25))).bfloat16()

    def weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        size = shape[0] * shape[1]
        start = int(torch.randint(len(noise) - size, ()))
        # Large embeddings spread the routing evenly.
        return noise[start : start + size].view(shape) * (200 if "embed" in name else 1)

    for file, shapes in shards.items():
        save_file({name: weight(name, shape) for name, shape in shapes.items()}, folder / file, {"format": "pt"})
    files = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("layers", type=int, nargs="?", default=LAYERS)
    write(**vars(parser.parse_args()))
