"""The last check before a program is used: a few small packed steps must agree with the model itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mixpass.errors import ConfigError, UnsupportedModelError
from mixpass.hf.model import borrowed, embedding_shape
from mixpass.hf.recurrent import cache_argument
from mixpass.hf.rope import depends_on_length, private_copy
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cpu_recorder import CpuRecorder
from mixpass.runtime.execution.executor import Executor
from mixpass.torch_private import buffers_of

LENGTHS = (9, 3)
# For each step: (request, first token, end) of its chunks, and how many of them decode.
STEPS = (([(0, 0, 5)], 0), ([(0, 5, 7), (1, 0, 1)], 0), ([(0, 7, 9), (1, 1, 2)], 1), ([(1, 2, 3)], 1))
# Relative error of a row's logits, by the size of the model's floats. In half precision its own rounding is most of it.
TOLERANCE = {4: 2e-3, 2: 0.2}


def _packed_logits(runner: Executor, prompts: list[list[int]]) -> list[Tensor]:
    rows: list[list[Tensor]] = [[] for _ in prompts]
    for spans, decodes in STEPS:
        chunks = [Chunk(prompts[r][start:end], start, [r], r, LENGTHS[r], end - start) for r, start, end in spans]
        logits, _ = runner.run(Batch(chunks, decodes))
        for chunk, part in zip(chunks, logits.split([chunk.logit_rows for chunk in chunks]), strict=True):
            rows[chunk.state_slot].append(part)
    return [torch.cat(parts) for parts in rows]


@contextmanager
def _undisturbed(original: Any) -> Iterator[Any]:
    with borrowed(original) as model, torch.no_grad():
        for module in filter(depends_on_length, model.modules()):
            buffers_of(module).update(buffers_of(private_copy(module)))
        yield model


def _model_logits(original: Any, whole: Tensor, stepwise: Tensor) -> list[Tensor]:
    """The second prompt goes token by token through the model's own cache, which the trace never saw."""
    with _undisturbed(original) as model:
        cache = {cache_argument(model) or "past_key_values": DynamicCache(config=model.config)}
        steps = [model(input_ids=ids, use_cache=True, return_dict=True, **cache) for ids in stepwise.split(1, dim=1)]
        (filled,) = cache.values()
        if any(getattr(layer, "keys", True) is None for layer in filled.layers):  # a user's module may keep no cache
            steps = [model(input_ids=stepwise, use_cache=False, return_dict=True)]
        at_once = model(input_ids=whole, use_cache=False, return_dict=True)
    return [at_once.logits[0], torch.cat([step.logits[0] for step in steps])]


def _error(actual: Tensor, expected: Tensor) -> float:
    """The median over rows, which forgives the odd token that rounding sends to another expert."""
    finite = expected.isfinite()
    expected, difference = expected.float().where(finite, 0), (actual.float() - expected).where(finite, 0)
    return (difference.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).quantile(0.5).item()


def _prompts(runner: Executor) -> list[Tensor]:
    vocabulary = min(runner.vocab_size, embedding_shape(runner.model)[0])
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocabulary, (1, n), generator=generator, device="cpu").to(runner.device) for n in LENGTHS]


def embeddings_stand_for_ids(runner: Executor) -> bool:
    """False for a model that, say, scales what it looks up, but not the embeddings that it is given."""
    ids = _prompts(runner)[0]
    with _undisturbed(runner.model) as model:
        inputs = {"input_ids": ids}, {"inputs_embeds": model.get_input_embeddings()(ids)}
        logits = [model(**given, use_cache=False, return_dict=True).logits[0] for given in inputs]
    return not runner.ranks.any("the probe of embeddings", not _error(*logits) <= TOLERANCE[4])


def _check(error: float, tolerance: float, offloaded: bool, custom: bool) -> None:
    if not error <= tolerance:
        others = " Or it reads an offloaded weight without calling its module: keep that module in memory." * offloaded
        others += " Or one of custom_passes changes what the model computes." * custom
        raise UnsupportedModelError(
            f"mixpass cannot rewrite this model: on a probe, the rewritten graph's logits differ from the model's "
            f"by {error:.1%}. Its forward does something that a trace does not show, such as keeping state between "
            "calls, or treating a single token or a cache in a way of its own." + others
        )


def _check_replay(runner: Executor, ids: list[int]) -> None:
    """A recording that missed a kernel would repeat its first values. Of three steps, the last is replayed."""
    if not (runner.graphs and isinstance(runner.graphs.recorder, CpuRecorder)):
        return
    replaying, plain, logits = runner.unquantized(1, len(ids)), runner.unquantized(1, len(ids)), []
    plain.graphs = None
    for small in replaying, plain:
        batches = (Batch([Chunk([token], at, [0], 0, 1, 1)], decodes=min(at, 1)) for at, token in enumerate(ids))
        logits.append([small.run(batch)[0] for batch in batches][-1])
    if not _error(*logits) <= TOLERANCE[4]:
        raise ConfigError("on a probe, a replayed decode step differs from one that is run: pass cpu_graphs=False")


def probe(runner: Executor) -> None:
    prompts = _prompts(runner)
    expected = _model_logits(runner.model, *prompts)
    actual = _packed_logits(runner.unquantized(len(LENGTHS), max(LENGTHS)), [ids[0].tolist() for ids in prompts])
    tolerance = TOLERANCE[min(4, *(cache.dtype.itemsize for cache in runner.program.caches))]
    with runner.ranks.together("the probe"):
        for error in map(_error, actual, expected):
            _check(error, tolerance, bool(runner.program.partition.most_loaded), bool(runner.options.custom_passes))
    _check_replay(runner, prompts[1][0].tolist())
