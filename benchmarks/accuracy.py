"""int4's KL from fp32 transformers, over that of llama.cpp's Q4_0: python benchmarks/accuracy.py [dense] [experts]

Each trained model reads some prose in bf16, a token at a time through the decode path, with default options.
`--parts` adds what bf16, the fp8 cache, int8 and int4 each cost.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from trained_experts import trained_experts_folder

import mixpass
from mixpass.hf.demo_model import demo_model_folder
from mixpass.runtime.accuracy import agreement, cached_logits, sample_prose

TOKENS = 768
MODELS = {"dense": demo_model_folder, "experts": trained_experts_folder}


def rounded_as_llama_cpp(name: str, weight: Tensor, bits: int) -> Tensor:
    """As Q4_0 or Q8_0 round. In their favour, scales and activations stay fp32, and the head keeps 8 bits."""
    if weight.ndim == 1 or name.endswith("mlp.gate.weight"):
        return weight
    groups = weight.unflatten(-1, (-1, 32))
    least, most = (-8, 7) if bits == 4 and ".layers." in name else (-127, 127)
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / least
    return ((groups / scales).nan_to_num().round().clamp(least, most) * scales).flatten(-2)


@torch.no_grad()
def fp32_logits(folder: Path, token_ids: list[int], bits: int | None = None) -> Tensor:
    """From transformers. To save memory, a module's weights are upcast, and rounded to `bits`, only while it runs."""
    model = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = model.from_pretrained(folder)
    stored = {weight: weight.data for weight in model.parameters()}

    def upcast(path: str, module: nn.Module, _: Any) -> None:
        for name, weight in module.named_parameters(path, recurse=False):
            weight.data = rounded_as_llama_cpp(name, weight.float(), bits) if bits else weight.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = stored[weight]

    for path, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(upcast, path))
        module.register_forward_hook(restore)
    return model(torch.tensor([token_ids]), use_cache=False).logits[0]


def report(folder: Path, parts: bool) -> None:
    token_ids = transformers.AutoTokenizer.from_pretrained(folder)(sample_prose(), verbose=False).input_ids[:TOKENS]
    reference = fp32_logits(folder, token_ids)

    def row(label: str, logits: Tensor) -> float:
        found = agreement(reference, logits, token_ids)
        print(f"  {label:48}KL {found.kl:.5f}, same top token {found.top1:.1%}, perplexity {found.perplexity:.2f}")
        return found.kl

    def ours(weights: str | None, path: str, dtype: torch.dtype = torch.bfloat16, **options: Any) -> float:
        engine = mixpass.load(folder, weights, dtype=dtype, **options).engine
        label = f"{weights or 'plain'}, {dtype}, {engine.options.kv_cache_dtype} cache, {path}"
        return row(label, torch.cat(list(cached_logits(engine, token_ids, decode=path == "decode"))))

    row("fp32 transformers", reference)
    q4_0 = row("Q4_0 in fp32", fp32_logits(folder, token_ids, 4))
    print(f"  int4's KL over Q4_0's: {ours('int4', 'decode') / q4_0:.2f}", flush=True)
    if parts:
        for cache in "fp8", "auto":
            for path in "prefill", "decode":
                ours(None, path, kv_cache_dtype=cache)
        row("Q8_0 in fp32", fp32_logits(folder, token_ids, 8))
        for weights in "int8", "int4":
            ours(weights, "prefill", torch.float32, kv_cache_dtype="auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--parts", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    for name in arguments.models:
        print(name, flush=True)
        report(MODELS[name](), arguments.parts)


if __name__ == "__main__":
    main()
