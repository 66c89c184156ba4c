"""Times llama.cpp, or its fork ik_llama.cpp, on a DeepSeek model of a given shape, with random weights in BF16 or Q4_0.

It needs the `gguf` package, and their `llama-batched-bench`, built for this CPU (see docs/performance.md).
"""

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType

TABLE_ROW = re.compile(r"(?:\| +[\d.]+ ){10}\|")  # Both programs print their results as the same table.


class Case(NamedTuple):
    requests: int
    prompt_tokens: int


class Seconds(NamedTuple):
    prefill: float
    decode: float


@functools.cache
def _random_blocks(kind: Type, deviation: float, *shape: int) -> np.ndarray:
    """Only the time matters, so all but the embeddings repeat 256 rows."""
    if kind is Type.Q6_K:  # The gguf package cannot write it. A block is random codes, then an fp16 scale.
        blocks = np.random.randint(0, 256, (256, shape[-1] // 256, 210), dtype=np.uint8)
        blocks[..., -2:] = np.array([1e-5], np.float16).view(np.uint8)
        rows = blocks.reshape(256, -1)
    else:
        rows = gguf.quants.quantize(
            deviation * torch.randn(256 if deviation < 1 else shape[0], shape[-1]).numpy(), kind
        )
    return np.resize(rows, (*shape[:-1], rows.shape[-1]))


def _layer_shapes(config: Any, dense: bool) -> dict[str, list[int]]:
    heads, hidden, rank = config.num_attention_heads, config.hidden_size, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    shapes = {"attn_norm": [hidden], "attn_q": [heads * (nope + rope), hidden], "attn_kv_a_mqa": [rank + rope, hidden]}
    shapes |= {"attn_kv_a_norm": [rank], "attn_k_b": [heads, rank, nope], "attn_v_b": [heads, value, rank]}
    shapes |= {"attn_output": [hidden, heads * value], "ffn_norm": [hidden]}
    mlps, inner = {"": [config.intermediate_size]}, config.moe_intermediate_size
    if not dense:
        shapes["ffn_gate_inp"] = [config.n_routed_experts, hidden]
        mlps = {"_exps": [config.n_routed_experts, inner], "_shexp": [inner * config.n_shared_experts]}
    for suffix, (*stack, width) in mlps.items():
        shapes |= {f"ffn_{name}{suffix}": [*stack, width, hidden] for name in ("gate", "up")}
        shapes[f"ffn_down{suffix}"] = [*stack, hidden, width]
    return shapes


def write_gguf(config: Any, path: Path, weights: str = "BF16") -> None:
    """As llama.cpp's own quantiser does, Q4_0 keeps the head in Q6_K and the routers in fp32."""
    heads, hidden, rank = config.num_attention_heads, config.hidden_size, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    layers, inner, dense = config.num_hidden_layers, config.intermediate_size, config.first_k_dense_replace
    writer = gguf.GGUFWriter(unfinished := path.with_name(f"{path.name}.partial"), "deepseek2")
    writer.add_tokenizer_model("none")
    sizes = {"vocab_size": config.vocab_size, "context_length": config.max_position_embeddings}
    sizes |= {"embedding_length": hidden, "feed_forward_length": inner, "layer_norm_rms_eps": 1e-6}
    sizes |= {"block_count": layers, "leading_dense_block_count": dense, "head_count": heads, "head_count_kv": 1}
    sizes |= {"q_lora_rank": 0, "kv_lora_rank": rank, "key_length": rank + rope, "value_length": rank}
    sizes |= {"key_length_mla": nope + rope, "value_length_mla": value, "rope_dimension_count": rope}
    sizes |= {"expert_count": config.n_routed_experts, "expert_used_count": config.num_experts_per_tok}
    sizes |= {"expert_shared_count": config.n_shared_experts, "expert_weights_scale": 1.0}
    sizes |= {"expert_feed_forward_length": config.moe_intermediate_size}
    for key, size in sizes.items():
        getattr(writer, f"add_{key}")(size)

    shapes = {"token_embd": [config.vocab_size, hidden], "output": [config.vocab_size, hidden], "output_norm": [hidden]}
    for number in range(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in _layer_shapes(config, number < dense).items()}
    for name, shape in shapes.items():
        if len(shape) == 1 or name.endswith("gate_inp"):
            writer.add_tensor(
                f"{name}.weight", (torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape)).numpy()
            )
        else:
            kind = Type.Q6_K if (name, weights) == ("output", "Q4_0") else Type[weights]
            deviation = 4.0 if name == "token_embd" else 0.02  # Large embeddings spread the routing evenly.
            writer.add_tensor(f"{name}.weight", _random_blocks(kind, deviation, *shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)
    _random_blocks.cache_clear()


def run(program: str, flags: Sequence[str], path: Path, cases: Sequence[Case], new_tokens: int) -> dict[Case, Seconds]:
    """One start of `llama-batched-bench`. Several cases need one cache that all requests share.

    It runs every count of requests with every length of prompt, but leaves out the pairs that overflow its cache.
    """
    counts, lengths = (",".join(map(str, sorted(set(each)))) for each in zip(*cases, strict=True))
    spare = 256 if len(cases) == 1 else 1  # A cache for each request is rounded to a multiple of 256.
    sizes = {"-t": torch.get_num_threads(), "-npl": counts, "-npp": lengths, "-ntg": new_tokens}
    sizes["-c"] = max(case.requests * (case.prompt_tokens + new_tokens + spare) for case in cases)
    command = [program, "-m", str(path.resolve()), *(str(word) for pair in sizes.items() for word in pair), *flags]
    with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs.
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder)
    output, measured = done.stdout.decode(errors="replace"), {}
    for row in TABLE_ROW.findall(output):
        prompt_tokens, _, requests, _, prefill, _, decode, *_ = row.strip("|").split("|")
        measured[Case(int(requests), int(prompt_tokens))] = Seconds(float(prefill), float(decode))
    if done.returncode or not measured.keys() >= set(cases):
        raise RuntimeError(f"{' '.join(command)} failed, with status {done.returncode}:\n{output[-2000:]}")
    return {case: measured[case] for case in cases}


def seconds(config: Any, requests: int, prompt_tokens: int, new_tokens: int) -> dict[str, Seconds]:
    """llama.cpp from PATH in BF16, with flash attention "on", and "off"."""
    case = Case(requests, prompt_tokens)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(config, path := Path(folder) / "model.gguf")
        return {fa: run("llama-batched-bench", ["-fa", fa], path, [case], new_tokens)[case] for fa in ("on", "off")}
