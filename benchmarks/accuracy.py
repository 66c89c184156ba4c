"""What bf16, the fp8 cache and packed weights cost on the trained model, against fp32 transformers, on some prose."""

import copy
from typing import Any

import torch
from workloads import trained

import mixpass
from mixpass.hf.demo_model import demo_model_folder
from mixpass.runtime.accuracy import agreement, cached_logits

TOKENS = 768


@torch.no_grad()
def rounded_as_llama_cpp(model: Any, bits: int) -> Any:
    """As Q4_0 or Q8_0 round. In their favour, scales and activations stay fp32, and the head keeps 8 bits."""
    for name, weight in (model := copy.deepcopy(model)).named_parameters():
        if weight.ndim == 2:
            groups = weight.unflatten(1, (-1, 32))
            least, most = (-8, 7) if bits == 4 and ".layers." in name else (-127, 127)
            scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / least
            groups.copy_((groups / scales).nan_to_num().round().clamp(least, most) * scales)
    return model


def main() -> None:
    exact, prose = trained(torch.float32)
    token_ids = prose[:TOKENS]
    with torch.no_grad():
        reference = exact(torch.tensor([token_ids]), use_cache=False).logits[0]
    print("fp32 transformers:", agreement(reference, reference, token_ids))
    model, _ = trained(torch.bfloat16)
    for kv_cache_dtype in ("fp8", "auto"):
        runner = mixpass.compile(model, kv_cache_dtype=kv_cache_dtype).engine.runner
        for path in ("prefill", "decode"):
            logits = torch.cat(list(cached_logits(runner, token_ids, decode=path == "decode")))
            print(f"bf16, {kv_cache_dtype} cache, {path}:", agreement(reference, logits, token_ids), flush=True)
    with torch.no_grad():
        for bits in 8, 4:
            logits = rounded_as_llama_cpp(exact, bits)(torch.tensor([token_ids]), use_cache=False).logits[0]
            print(f"llama.cpp's Q{bits}_0 rounding, in fp32:", agreement(reference, logits, token_ids))
            for dtype, kv_cache_dtype in (torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.bfloat16, "fp8"):
                fast = mixpass.load(demo_model_folder(), f"int{bits}", dtype=dtype, kv_cache_dtype=kv_cache_dtype)
                logits = torch.cat(list(cached_logits(fast.engine.runner, token_ids, decode=False)))
                print(
                    f"int{bits}, {dtype}, {kv_cache_dtype} cache:", agreement(reference, logits, token_ids), flush=True
                )


if __name__ == "__main__":
    main()
