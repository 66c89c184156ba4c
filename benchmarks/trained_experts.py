"""A trained model with latent attention and experts. `python benchmarks/trained_experts.py` prints its folder.

It is IBM's Granite 3.1 1B-A400M (Apache-2.0), re-expressed with no training as `Mistral4ForCausalLM`: 24 layers of 32
experts, 8 for each token, and 3 GB in bf16. The method is that of `mixpass.hf.demo_model`. Its routing, activations and
answers are a real model's. Its latent is wider than a real one, so measure speed against a peer on `released.py`'s.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Mistral4Config, Mistral4ForCausalLM

from mixpass.hf.demo_model import attention_settings, cached_folder, latent_weights

SOURCE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROTATED_PAIRS = (24,) * 8  # for each of its key heads


def _config(source: Any) -> Any:
    kept = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_experts_per_tok"]
    experts = {"moe_intermediate_size": source.intermediate_size, "n_routed_experts": source.num_local_experts}
    experts |= {"n_shared_experts": 1, "first_k_dense_replace": 0}
    routing = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    attention = attention_settings(source, ROTATED_PAIRS)
    attention["rope_parameters"]["llama_4_scaling_beta"] = 0.0
    settings = {name: getattr(source, name) for name in (*kept, "rms_norm_eps")}
    return Mistral4Config(tie_word_embeddings=False, **settings, **experts, **routing, **tokens, **attention)


def _layer_weights(layer: Any, config: Any) -> dict[str, Tensor]:
    """Granite scales each residual branch, which is folded into the branch's last matrix."""
    moe, residual = layer.block_sparse_moe, config.residual_multiplier
    attention = latent_weights(layer.self_attn, ROTATED_PAIRS)
    attention["o_proj.weight"] = layer.self_attn.o_proj.weight * residual
    inner, hidden = config.intermediate_size, config.hidden_size
    shared = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    return {
        **{f"self_attn.{name}": weight for name, weight in attention.items()},
        "input_layernorm.weight": layer.input_layernorm.weight,
        "post_attention_layernorm.weight": layer.post_attention_layernorm.weight,
        "mlp.gate.weight": moe.router.weight,
        "mlp.experts.gate_up_proj": moe.experts.gate_up_proj,
        "mlp.experts.down_proj": moe.experts.down_proj * residual,
        # The source has no shared expert.
        **{f"mlp.shared_experts.{name}.weight": torch.zeros(shape) for name, shape in shared.items()},
    }


@torch.no_grad()
def convert(folder: Path) -> None:
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.bfloat16)
    config, embedding = source.config, source.model.embed_tokens.weight
    state = {"model.embed_tokens.weight": embedding * config.embedding_multiplier, "lm_head.weight": embedding}
    state["model.norm.weight"] = source.model.norm.weight / config.logits_scaling
    for number, layer in enumerate(source.model.layers):
        state |= {f"model.layers.{number}.{name}": w.bfloat16() for name, w in _layer_weights(layer, config).items()}
    converted = _config(config)
    with torch.device("meta"):
        model = Mistral4ForCausalLM(converted)
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)


def trained_experts_folder() -> Path:
    """Downloads the source (2.7 GB) and converts it, the first time."""
    return cached_folder("granite-3.1-1b-mla", convert)


if __name__ == "__main__":
    print(trained_experts_folder())
