"""What bf16 weights and the fp8 cache cost on the trained model, against fp32 transformers, on some prose."""

import torch
from workloads import trained

import mixpass
from mixpass.accuracy import agreement, cached_logits

TOKENS = 768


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


if __name__ == "__main__":
    main()
