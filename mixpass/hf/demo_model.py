"""A small trained model with latent attention: SmolLM2-135M-Instruct, re-expressed as `DeepseekV3ForCausalLM`.

Real DeepSeek checkpoints start at 31 GB. This one needs no training: the source's values, and those parts of its keys
that rope turns slowest, are stacked into the latent, and the up-projection hands each head its share. The other key
dimensions become the rope key, with longrope's factors restoring their frequencies. Perplexity is unchanged to 0.5%.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, DeepseekV3ForCausalLM

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROTATED_PAIRS = (21, 21, 22)  # for each of the source's key heads; its slower pairs go into the latent, unrotated
HEAD, RANK, ROPE, NOPE = 64, 256, 128, 32
TINY = 2.0**-24  # the latent's RMSNorm is linear for inputs far below its epsilon
KEPT_SETTINGS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
KEPT_SETTINGS += ["rms_norm_eps", "bos_token_id", "eos_token_id", "pad_token_id"]


def _config(source: Any) -> Any:
    theta = source.rope_parameters["rope_theta"]
    wanted = torch.cat([theta ** (-2 * torch.arange(pairs, dtype=torch.float64) / HEAD) for pairs in ROTATED_PAIRS])
    factors = (theta ** (-2 * torch.arange(ROPE // 2, dtype=torch.float64) / ROPE) / wanted).tolist()
    rope = {"rope_type": "longrope", "rope_theta": theta, "short_factor": factors, "long_factor": factors}
    rope |= {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": 8192}
    return DeepseekV3Config(
        **{name: getattr(source, name) for name in KEPT_SETTINGS},
        first_k_dense_replace=source.num_hidden_layers,
        num_key_value_heads=source.num_attention_heads,
        q_lora_rank=None,
        kv_lora_rank=RANK,
        qk_rope_head_dim=ROPE,
        qk_nope_head_dim=NOPE,
        v_head_dim=HEAD,
        rope_interleave=False,
        rope_parameters=rope,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
    )


def _latent_weights(attention: Any) -> dict[str, Tensor]:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    queries, keys, values = (projection.weight.detach().unflatten(0, (-1, HEAD)) for projection in projections)
    heads, _, hidden = queries.shape
    query, down = torch.zeros(heads, NOPE + ROPE, hidden), torch.zeros(RANK + ROPE, hidden)
    up = torch.zeros(heads, NOPE + HEAD, RANK)
    first_pair, first_still = 0, len(values) * HEAD
    for group, pairs in enumerate(ROTATED_PAIRS):
        own = slice(group * heads // len(keys), (group + 1) * heads // len(keys))
        still = [*range(pairs, HEAD // 2), *range(HEAD // 2 + pairs, HEAD)]
        value_rows, still_rows = slice(group * HEAD, (group + 1) * HEAD), slice(first_still, first_still + len(still))
        down[value_rows], down[still_rows] = values[group] * TINY, keys[group, still] * TINY
        up[own, NOPE:, value_rows], up[own, : len(still), still_rows] = torch.eye(HEAD), torch.eye(len(still))
        query[own, : len(still)] = queries[own, still]
        for half in (0, 1):
            rotated, at = slice(half * HEAD // 2, half * HEAD // 2 + pairs), half * ROPE // 2 + first_pair
            down[RANK + at : RANK + at + pairs] = keys[group, rotated]
            query[own, NOPE + at : NOPE + at + pairs] = queries[own, rotated]
        first_pair, first_still = first_pair + pairs, first_still + len(still)
    return {
        "q_proj.weight": query.flatten(0, 1) * ((NOPE + ROPE) / HEAD) ** 0.5,
        "kv_a_proj_with_mqa.weight": down,
        "kv_a_layernorm.weight": torch.full((RANK,), 1e-3 / TINY),
        "kv_b_proj.weight": up.flatten(0, 1),
    }


def convert(folder: Path) -> None:
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    state = {
        name: weight for name, weight in source.state_dict().items() if name.split(".")[-2] not in ("k_proj", "v_proj")
    }
    for index, layer in enumerate(source.model.layers):
        state |= {f"model.layers.{index}.self_attn.{name}": w for name, w in _latent_weights(layer.self_attn).items()}
    model = DeepseekV3ForCausalLM.from_pretrained(
        None, config=_config(source.config), state_dict=state, dtype=torch.float32
    )
    model.generation_config = source.generation_config
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)


def demo_model_folder() -> Path:
    """Downloads the source (270 MB) and converts it, the first time. The result is in fp32."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixpass" / "smollm2-135m-mla"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # it appears whole or not at all
                convert(Path(scratch) / folder.name)
                (Path(scratch) / folder.name).rename(folder)
    return folder
