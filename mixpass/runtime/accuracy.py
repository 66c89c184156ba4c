"""How far the engine's predictions are from the unmodified model's, on a given text."""

import pydoc_data.topics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mixpass.errors import RequestError
from mixpass.runtime.engine import Engine
from mixpass.runtime.execution.batch import Batch, Chunk


def sample_prose() -> str:
    """English that every Python installation has: some 10,000 tokens of the language reference."""
    return " ".join(pydoc_data.topics.topics[topic] for topic in ("execmodel", "objects", "types", "calls", "class"))


@dataclass(frozen=True)
class Agreement:
    kl: float  # mean over the tokens, in nats, from the reference
    top1: float  # share of tokens with the same most likely successor
    perplexity: float


def agreement(reference: Tensor, logits: Tensor, token_ids: list[int]) -> Agreement:
    """Both logits are [tokens, vocabulary]."""
    expected, actual = reference.float().log_softmax(-1), logits.float().log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).where(expected > -torch.inf, 0).sum(-1).mean().clamp(min=0)
    loss = torch.nn.functional.nll_loss(actual[:-1], torch.tensor(token_ids[1:], device=actual.device))
    return Agreement(kl.item(), (expected.argmax(-1) == actual.argmax(-1)).float().mean().item(), loss.exp().item())


def cached_logits(engine: Engine, token_ids: list[int], decode: bool) -> Iterator[Tensor]:
    """Every token's logits, step by step: all through the prefill path, or all through the decode path.

    It writes over the engine's cache, so that must hold no requests or prefixes.
    """
    runner = engine.runner
    if len(token_ids) > runner.num_pages * runner.options.page_size:
        raise RequestError(f"{len(token_ids)} tokens do not fit the cache: raise max_cache_tokens")
    size = 1 if decode else runner.batch_max_tokens
    for start in range(0, len(token_ids), size):
        tokens = token_ids[start : start + size]
        chunk = Chunk(tokens, start, range(runner.num_pages), 0, len(token_ids), len(tokens))
        yield runner.run(Batch([chunk], decodes=int(decode)))[0]
