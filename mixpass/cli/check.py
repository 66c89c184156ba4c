"""`mixpass check`"""

import argparse
import gc
from typing import Any

import torch

from mixpass.cli.arguments import MAX_KL, compile_options
from mixpass.cli.loading import compile_model, load_model
from mixpass.cli.progress import waiting
from mixpass.cli.prompts import read_text
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import ConfigError, RequestError, TooLarge
from mixpass.hf.model import borrowed, embedding_shape, model_device
from mixpass.runtime.accuracy import agreement, cached_logits, sample_prose


def _own_logits(model: Any, token_ids: list[int], description: str) -> torch.Tensor:
    if max(token_ids) >= (vocabulary := embedding_shape(model)[0]):
        raise RequestError(f"the tokenizer gives id {max(token_ids)}, outside the model's vocabulary of {vocabulary}")
    with waiting(description), torch.no_grad(), borrowed(model) as twin:
        return twin(torch.tensor([token_ids], device=model_device(model)), use_cache=False).logits[0]


def _before_packing(arguments: argparse.Namespace, token_ids: list[int]) -> torch.Tensor:
    """The logits of the checkpoint as it is stored. That model is freed before the packed model is loaded."""
    try:
        model = load_model(argparse.Namespace(**vars(arguments) | {"weights": None}))
    except TooLarge as error:
        raise ConfigError(
            f"to show what --weights costs, check first runs the checkpoint as it is stored, but {error.shortfall}. "
            "Add --device-map auto --offload-folder FOLDER"
        ) from error
    return _own_logits(model, token_ids, "Running the unmodified model")


def run(arguments: argparse.Namespace) -> int:
    options = compile_options(arguments)
    text = read_text(arguments.text) if arguments.text else sample_prose()
    token_ids = load_tokenizer(arguments)(text, verbose=False).input_ids[: arguments.tokens]
    if len(token_ids) < 2:
        raise RequestError(f"the check needs a text of at least 2 tokens, not {len(token_ids)}")
    logits = {}
    if arguments.weights:
        logits["unmodified"] = _before_packing(arguments, token_ids)
        gc.collect()
    model, own = load_model(arguments), arguments.weights or "unmodified"
    engine = compile_model(model, options).engine
    logits[own] = _own_logits(model, token_ids, f"Running the {own} model")
    for path in ("prefill", "decode"):
        parts = []
        with waiting(f"Running the {path} path", len(token_ids)) as bar:
            for part in cached_logits(engine, token_ids, decode=path == "decode"):
                parts.append(part)
                bar.update(len(part))
        logits[path] = torch.cat(parts)
    results = {name: agreement(logits["unmodified"], each, token_ids) for name, each in logits.items()}
    weights = arguments.weights or model.dtype
    print(f"{len(token_ids)} tokens, {weights} weights, kv_cache_dtype={engine.options.kv_cache_dtype}")
    print(f"{'':12}{'KL':>10}{'top-1':>10}{'perplexity':>12}")
    for path, result in results.items():
        print(f"{path:12}{result.kl:10.5f}{result.top1:10.1%}{result.perplexity:12.3f}")
    limit = MAX_KL[arguments.weights] if arguments.max_kl is None else arguments.max_kl
    passed = all(result.kl <= limit for result in results.values())
    print(f"KL is {'within' if passed else 'past'} the threshold of {limit}.")
    return int(not passed)
