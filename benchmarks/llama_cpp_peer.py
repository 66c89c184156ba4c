"""Times llama.cpp on a dense DeepSeek model of a given shape, with random bf16 weights.

It needs the `gguf` package, and `llama-batched-bench` on PATH, built for this CPU (see docs/performance.md).
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch


class Seconds(NamedTuple):
    prefill: float
    decode: float


def write_gguf(config: Any, path: Path) -> None:
    heads, hidden, rank = config.num_attention_heads, config.hidden_size, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    layers, inner = config.num_hidden_layers, config.intermediate_size
    writer = gguf.GGUFWriter(path, "deepseek2")
    writer.add_tokenizer_model("none")
    sizes = {"vocab_size": config.vocab_size, "context_length": config.max_position_embeddings}
    sizes |= {"embedding_length": hidden, "feed_forward_length": inner, "layer_norm_rms_eps": 1e-6}
    sizes |= {"block_count": layers, "leading_dense_block_count": layers, "head_count": heads, "head_count_kv": 1}
    sizes |= {"q_lora_rank": 0, "kv_lora_rank": rank, "key_length": rank + rope, "value_length": rank}
    sizes |= {"key_length_mla": nope + rope, "value_length_mla": value, "rope_dimension_count": rope}
    # The format demands experts, though no layer has any.
    sizes |= {"expert_count": 2, "expert_used_count": 1, "expert_shared_count": 1, "expert_feed_forward_length": 64}
    for key, size in sizes.items():
        getattr(writer, f"add_{key}")(size)

    layer = {"attn_norm": [hidden], "attn_q": [heads * (nope + rope), hidden], "attn_kv_a_mqa": [rank + rope, hidden]}
    layer |= {"attn_kv_a_norm": [rank], "attn_k_b": [heads, rank, nope], "attn_v_b": [heads, value, rank]}
    layer |= {"attn_output": [hidden, heads * value], "ffn_norm": [hidden]}
    layer |= {"ffn_gate": [inner, hidden], "ffn_up": [inner, hidden], "ffn_down": [hidden, inner]}
    shapes = {"token_embd": [config.vocab_size, hidden], "output": [config.vocab_size, hidden], "output_norm": [hidden]}
    shapes |= {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", torch.ones(shape).numpy())
        else:
            data = (0.02 * torch.randn(shape)).bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(config: Any, requests: int, prompt_tokens: int, new_tokens: int) -> dict[str, Seconds]:
    """With flash attention "on", and "off"."""
    sizes = {"-t": torch.get_num_threads(), "-c": requests * (prompt_tokens + new_tokens + 256)}
    sizes |= {"-npl": requests, "-npp": prompt_tokens, "-ntg": new_tokens}
    flags = [str(word) for pair in sizes.items() for word in pair]
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write_gguf(config, path)
        for flash in "on", "off":
            command = ["llama-batched-bench", "-m", str(path), "-fa", flash, "--output-format", "jsonl", *flags]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            row = next(json.loads(line) for line in output.splitlines() if line.startswith("{"))
            runs[flash] = Seconds(row["t_pp"], row["t_tg"])
    return runs
