"""A small trained model with latent attention: SmolLM2-135M-Instruct, re-expressed as `DeepseekV3ForCausalLM`.

Real DeepSeek checkpoints start at 31 GB. This one needs no training: the source's values, and those parts of its keys
that rope turns slowest, are stacked into the latent, and the up-projection hands each head its share. The other key
dimensions become the rope key, with longrope's factors restoring their frequencies. Perplexity is unchanged to 0.5%.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, DeepseekV3ForCausalLM

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROTATED_PAIRS = (21, 21, 22)  # for each of the source's key heads; its slower pairs go into the latent, unrotated
HEAD, NOPE = 64, 32
TINY = 2.0**-24  # the latent's RMSNorm is linear for inputs far below its epsilon
KEPT_SETTINGS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
KEPT_SETTINGS += ["rms_norm_eps", "bos_token_id", "eos_token_id", "pad_token_id"]


def attention_settings(source: Any, rotated_pairs: Sequence[int]) -> dict[str, Any]:
    """The fields of a config with latent attention that does what the attention of the config `source` does."""
    theta, rotated = source.rope_parameters["rope_theta"], sum(rotated_pairs)
    wanted = torch.cat([theta ** (-2 * torch.arange(pairs, dtype=torch.float64) / HEAD) for pairs in rotated_pairs])
    factors = (theta ** (-torch.arange(rotated, dtype=torch.float64) / rotated) / wanted).tolist()
    rope = {"rope_type": "longrope", "rope_theta": theta, "short_factor": factors, "long_factor": factors}
    rope |= {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": 8192}
    return {
        "num_key_value_heads": source.num_attention_heads,
        "q_lora_rank": None,
        "kv_lora_rank": 2 * (len(rotated_pairs) * HEAD - rotated),
        "qk_rope_head_dim": 2 * rotated,
        "qk_nope_head_dim": NOPE,
        "v_head_dim": HEAD,
        "rope_interleave": False,
        "rope_parameters": rope,
        "max_position_embeddings": 8192,
    }


def latent_weights(attention: Any, rotated_pairs: Sequence[int]) -> dict[str, Tensor]:
    """The weights that go with `attention_settings`, for one grouped-query attention module."""
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    queries, keys, values = (each.weight.detach().float().unflatten(0, (-1, HEAD)) for each in projections)
    (heads, _, hidden), rope = queries.shape, 2 * sum(rotated_pairs)
    rank = 2 * len(keys) * HEAD - rope
    query, down = torch.zeros(heads, NOPE + rope, hidden), torch.zeros(rank + rope, hidden)
    up = torch.zeros(heads, NOPE + HEAD, rank)
    first_pair, first_still = 0, len(values) * HEAD
    for group, pairs in enumerate(rotated_pairs):
        own = slice(group * heads // len(keys), (group + 1) * heads // len(keys))
        still = [*range(pairs, HEAD // 2), *range(HEAD // 2 + pairs, HEAD)]
        value_rows, still_rows = slice(group * HEAD, (group + 1) * HEAD), slice(first_still, first_still + len(still))
        down[value_rows], down[still_rows] = values[group] * TINY, keys[group, still] * TINY
        up[own, NOPE:, value_rows], up[own, : len(still), still_rows] = torch.eye(HEAD), torch.eye(len(still))
        query[own, : len(still)] = queries[own, still]
        for half in (0, 1):
            rotated, at = slice(half * HEAD // 2, half * HEAD // 2 + pairs), half * rope // 2 + first_pair
            down[rank + at : rank + at + pairs] = keys[group, rotated]
            query[own, NOPE + at : NOPE + at + pairs] = queries[own, rotated]
        first_pair, first_still = first_pair + pairs, first_still + len(still)
    return {
        "q_proj.weight": query.flatten(0, 1) * attention.scaling * (NOPE + rope) ** 0.5,
        "kv_a_proj_with_mqa.weight": down,
        "kv_a_layernorm.weight": torch.full((rank,), 1e-3 / TINY),
        "kv_b_proj.weight": up.flatten(0, 1),
    }


def convert(folder: Path) -> None:
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    state = {
        name: weight for name, weight in source.state_dict().items() if name.split(".")[-2] not in ("k_proj", "v_proj")
    }
    for index, layer in enumerate(source.model.layers):
        latent = latent_weights(layer.self_attn, ROTATED_PAIRS)
        state |= {f"model.layers.{index}.self_attn.{name}": weight for name, weight in latent.items()}
    config = DeepseekV3Config(
        **{name: getattr(source.config, name) for name in KEPT_SETTINGS},
        **attention_settings(source.config, ROTATED_PAIRS),
        first_k_dense_replace=source.config.num_hidden_layers,
        tie_word_embeddings=True,
    )
    model = DeepseekV3ForCausalLM.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    model.generation_config = source.generation_config
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)


def cached_folder(name: str, write: Callable[[Path], None]) -> Path:
    """A folder in the user's cache, which `write` makes the first time."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mixpass" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # it appears whole or not at all
                write(Path(scratch, name))
                Path(scratch, name).rename(folder)
    return folder


def demo_model_folder() -> Path:
    """Downloads the source (270 MB) and converts it, the first time. The result is in fp32."""
    return cached_folder("smollm2-135m-mla", convert)
