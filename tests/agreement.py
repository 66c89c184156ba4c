"""Holds a compiled model to the tokens and logits of an oracle that uses no cache."""

import torch

from tests import zoo

EXACT = {"kv_cache_dtype": "auto", "backend": "reference", "compiler": "eager", "batch_max_tokens": 13, "page_size": 4}
PROMPTS = torch.randint(zoo.VOCAB, (2, 19), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_agrees(fast, oracle, tolerance=1e-4):
    """Through chunked prefill, mixed steps and decode. Returns the logits at the prompts' ends."""
    steps = fast.engine.stats.steps
    out = fast.generate(
        input_ids=PROMPTS, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert fast.engine.stats.steps > steps
    expected = oracle(input_ids=out.sequences[:, :-1], use_cache=False).logits[:, -5:].float()
    torch.testing.assert_close(torch.stack(out.logits, 1), expected, atol=tolerance, rtol=0)
    return out.logits[0]
