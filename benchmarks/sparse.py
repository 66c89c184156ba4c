"""Sparse attention at DeepSeek-V3.2's and V4's real attention widths: python benchmarks/sparse.py [v32] [v4]

The models are random, in bf16, with one layer of each kind and next to no MLP. Prefilling 32k tokens at these widths
would take minutes, so a model with two narrow heads, whose caches have the same shapes, fills the cache for both sides.
"""

import argparse
import copy
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from generate import machine, timed
from workloads import random_prompts

import mixpass
from mixpass.cli.demo import fastest_dtype
from mixpass.runtime.execution.batch import Batch, Chunk

CONTEXTS, PEER_CONTEXT, CHUNKS, STEPS = (4096, 8192, 16384, 32768), 8192, (64, 256), 8
COMMON = {"vocab_size": 4096, "max_position_embeddings": 65536, "moe_intermediate_size": 64, "n_routed_experts": 4}
COMMON |= {"num_experts_per_tok": 2, "index_head_dim": 128}
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "v32": (
        "deepseek_v32",
        {"num_hidden_layers": 1, "mlp_layer_types": ["dense"], "intermediate_size": 64, "index_topk": 2048}
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
        {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536},
        {"num_key_value_heads": 2},
    ),
    "v4": (
        "deepseek_v4",
        {"num_hidden_layers": 2, "mlp_layer_types": ["moe"] * 2, "index_topk": 512, "head_dim": 512}
        | {"sliding_window": 128, "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]},
        {"hidden_size": 4096, "num_attention_heads": 64, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024},
        {"o_groups": 1, "o_lora_rank": 64, "hc_sinkhorn_iters": 1},
    ),
}
NARROW = {"hidden_size": 128, "num_attention_heads": 2, "q_lora_rank": 64, "index_n_heads": 2}


def build(family: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def profiled(action: Callable[[], object], memory: bool = False) -> list[Any]:
    with torch.profiler.profile(profile_memory=memory) as profile:
        action()
    return list(profile.profiler.kineto_results.events())


def milliseconds(events: list[Any], op: str) -> float:
    return float(sum(event.duration_ns() for event in events if event.name() == f"mixpass::{op}") / 1e6)


def peak_megabytes(events: list[Any]) -> float:
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return float(max(itertools.accumulate(size for _, size in changes)) / 1e6)


class Sequence:
    """One request, continued by whichever runner is given."""

    def __init__(self) -> None:
        (self.tokens,), self.length = random_prompts(1, max(CONTEXTS) + 1024), 0

    def advance(self, runner: Any, count: int) -> None:
        chunk = Chunk(self.tokens[self.length :][:count], self.length, range(runner.num_pages), 0, 0, 1)
        runner.run(Batch([chunk], decodes=int(count == 1)))
        self.length += count


def mixpass_rows(wide: Any, narrow: Any) -> dict[int, float]:
    """Prints a row for each context, and returns the milliseconds of a whole decode step."""
    options = {"max_cache_tokens": max(CONTEXTS) + 1024, "max_running_requests": 1}
    runner = mixpass.compile(wide, **options).engine.runner
    filler = mixpass.compile(narrow, compiler="eager", **options).engine.runner
    filler.memory, sequence, steps = runner.memory, Sequence(), {}
    print(f"context  step ms  attention ms  indexer ms  peak MB of a prefill chunk of {CHUNKS}")
    for context in CONTEXTS:
        while sequence.length < context:
            sequence.advance(filler, min(512, context - sequence.length))
        steps[context] = 1e3 * statistics.median(timed(lambda: sequence.advance(runner, 1)) for _ in range(STEPS))
        runs = [profiled(lambda: sequence.advance(runner, 1)) for _ in range(STEPS)]
        attention, indexer = (
            statistics.median(milliseconds(run, op) for run in runs) for op in ("split_attention", "select_keys")
        )
        peaks = [peak_megabytes(profiled(lambda n=size: sequence.advance(runner, n), memory=True)) for size in CHUNKS]
        print(
            f"{context:7}{steps[context]:9.1f}{attention:14.2f}{indexer:12.2f}",
            *(f"{peak:8.0f}" for peak in peaks),
            flush=True,
        )
    return steps


@torch.no_grad()
def transformers_milliseconds(wide: Any, narrow: Any) -> float:
    dtype = fastest_dtype(wide.device)
    wide, narrow = copy.deepcopy(wide).to(dtype), copy.deepcopy(narrow).to(dtype)
    ids, cache = torch.tensor(random_prompts(1, PEER_CONTEXT)), transformers.DynamicCache(config=wide.config)
    for chunk in ids.split(512, dim=1):
        narrow(chunk, cache=cache, logits_to_keep=1)
    return 1e3 * min(timed(lambda: wide(ids[:, :1], cache=cache)) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    names = parser.parse_args().models
    print(machine())
    for name in names:
        family, shared, real, small = MODELS[name]
        wide, narrow = build(family, **shared, **real, index_n_heads=64), build(family, **shared, **NARROW, **small)
        print(f"\n{family}")
        ours, theirs = mixpass_rows(wide, narrow)[PEER_CONTEXT], transformers_milliseconds(wide, narrow)
        print(
            f"decode step at {PEER_CONTEXT}: transformers {theirs:.0f} ms, mixpass {ours:.1f} ms; {theirs / ours:.1f}x"
        )


if __name__ == "__main__":
    main()
