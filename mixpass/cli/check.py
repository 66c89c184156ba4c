"""`mixpass check`"""

import argparse

import torch
from tqdm import tqdm

from mixpass.accuracy import agreement, cached_logits, sample_prose
from mixpass.cli.arguments import compile_options
from mixpass.cli.loading import compile_model, load_model, load_tokenizer
from mixpass.cli.progress import waiting
from mixpass.cli.prompts import read_text
from mixpass.errors import RequestError


def run(arguments: argparse.Namespace) -> int:
    options = compile_options(arguments)
    text = read_text(arguments.text) if arguments.text else sample_prose()
    token_ids = load_tokenizer(arguments)(text, verbose=False).input_ids[: arguments.tokens]
    if len(token_ids) < 2:
        raise RequestError(f"the check needs a text of at least 2 tokens, not {len(token_ids)}")
    model = load_model(arguments)
    runner = compile_model(model, options).engine.runner
    with waiting("Running the unmodified model"), torch.no_grad():
        reference = model(torch.tensor([token_ids], device=runner.device), use_cache=False).logits[0]
    results = {"unmodified": agreement(reference, reference, token_ids)}
    for path in ("prefill", "decode"):
        steps = cached_logits(runner, token_ids, decode=path == "decode")
        logits = torch.cat(list(tqdm(steps, path, len(token_ids) if path == "decode" else None, unit="step")))
        results[path] = agreement(reference, logits, token_ids)
    print(f"{len(token_ids)} tokens, {model.dtype} weights, kv_cache_dtype={runner.options.kv_cache_dtype}")
    print(f"{'':12}{'KL':>10}{'top-1':>10}{'perplexity':>12}")
    for path, result in results.items():
        print(f"{path:12}{result.kl:10.5f}{result.top1:10.1%}{result.perplexity:12.3f}")
    passed = all(result.kl <= arguments.max_kl for result in results.values())
    print(f"KL is {'within' if passed else 'past'} the threshold of {arguments.max_kl}.")
    return int(not passed)
