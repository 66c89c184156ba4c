"""The models and requests on which speed is measured. To save a model: python benchmarks/workloads.py lite FOLDER"""

import argparse
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DeepseekV3Config, DeepseekV3ForCausalLM

from mixpass.hf.demo_model import demo_model_folder
from mixpass.runtime.accuracy import sample_prose


class Workload(NamedTuple):
    model: Any
    prompts: list[list[int]]
    new_tokens: int


def trained(dtype: torch.dtype = torch.bfloat16) -> tuple[Any, list[int]]:
    """The demo's model, and the ids of some prose."""
    folder = demo_model_folder()
    prose = AutoTokenizer.from_pretrained(folder)(sample_prose(), verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval(), prose


def lite(layers: int = 2) -> Any:
    """DeepSeek-V2-Lite's attention at its real size, in a random model that two cores can run."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 4096, "hidden_size": 2048, "intermediate_size": 2816, "max_position_embeddings": 32768}
    attention = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512}
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = DeepseekV3Config(
        num_hidden_layers=layers, first_k_dense_replace=layers, **sizes, **attention, **heads, **tokens
    )
    return DeepseekV3ForCausalLM(config).to(torch.bfloat16).eval()


def tiny() -> Any:
    """A model so small that the engine's own overhead dominates a step."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": None, "kv_lora_rank": 32}
    heads = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    return DeepseekV3ForCausalLM(DeepseekV3Config(first_k_dense_replace=1, **sizes, **attention, **heads)).eval()


def random_prompts(count: int, length: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [[rng.randrange(3, 4096) for _ in range(length)] for _ in range(count)]


def chat_prompts(prose: list[int]) -> list[list[int]]:
    """16 prompts of 32 to 512 tokens of real text, their lengths log-uniform."""
    rng = random.Random(0)
    spans = [(rng.randrange(len(prose) - 512), round(32 * 16 ** rng.random())) for _ in range(16)]
    return [prose[start : start + length] for start, length in spans]


def chat() -> Workload:
    model, prose = trained()
    return Workload(model, chat_prompts(prose), 64)


def long() -> Workload:
    return Workload(lite(), random_prompts(8, 1024), 128)


WORKLOADS: dict[str, Callable[[], Workload]] = {"chat": chat, "long": long}


def left_padded(prompts: list[list[int]]) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Save a model in bf16, for the commands that take a MODEL.")
    parser.add_argument("model", choices=["lite", "trained"])
    parser.add_argument("folder")
    arguments = parser.parse_args()
    if arguments.model == "lite":
        lite().save_pretrained(arguments.folder)
    else:
        trained()[0].save_pretrained(arguments.folder)
        AutoTokenizer.from_pretrained(demo_model_folder()).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
