"""The last check before a program is used: a few small packed steps must agree with the model itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from mixpass.compiler.report import refusal
from mixpass.compiler.trace.source import attribute_line
from mixpass.compiler.trace.trial import NO_STATE
from mixpass.errors import ConfigError
from mixpass.hf.model import borrowed, embedding_shape
from mixpass.hf.module_state import ModuleState
from mixpass.hf.recurrent import cache_argument
from mixpass.hf.rope import depends_on_length, private_copy
from mixpass.patterns.graph import Scope
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.cpu_recorder import CpuRecorder
from mixpass.runtime.execution.executor import Executor
from mixpass.torch_private import buffers_of

LENGTHS = (9, 3)
# For each step: (request, first token, end) of its chunks, and how many of them decode.
STEPS = (([(0, 0, 5)], 0), ([(0, 5, 7), (1, 0, 1)], 0), ([(0, 7, 9), (1, 1, 2)], 1), ([(1, 2, 3)], 1))
# Relative error of a row's logits, by the size of the model's floats. In half precision its own rounding is most of it.
TOLERANCE = {4: 2e-3, 2: 0.2}
STATE_TOLERANCE = 1e-6  # between two runs of the same code on the same shapes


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


def _at_once(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits[0]
    return logits


def _token_by_token(model: Any, ids: Tensor) -> Tensor | None:
    """Through the model's own cache, which the trace never saw. None if it keeps none that works."""
    cache = DynamicCache(config=model.config)
    given = {cache_argument(model) or "past_key_values": cache, "use_cache": True, "return_dict": True}
    try:
        steps = [model(input_ids=token, **given).logits[0] for token in ids.split(1, dim=1)]
    except (AttributeError, TypeError, AssertionError, IndexError):  # It is for an older transformers, or has no cache.
        return None
    is_filled = cache.layers and not any(getattr(layer, "keys", True) is None for layer in cache.layers)
    return torch.cat(steps) if is_filled else None


def _check_stateless(runner: Executor, model: Any, changed: list[tuple[str, str]], ids: Tensor, logits: Tensor) -> None:
    """`model` is a copy whose forwards have changed these attributes, and then gave `logits`. A new one must agree."""
    fresh = []
    for _ in range(2):
        with _undisturbed(runner.model) as other:
            fresh.append(_at_once(other, ids))
    drift, noise = (_error(each, fresh[0], quantile=1) for each in (logits, fresh[1]))
    if not drift <= 4 * noise + STATE_TOLERANCE:
        path, name = changed[0]
        others = ", ".join(f"{at}.{each}" for at, each in changed[1:4])
        reason = f"on a probe, its logits depend on earlier calls, which change `{name}`"
        scope = Scope(path, attribute_line(model.get_submodule(path), name))
        raise refusal(runner.model, scope, reason + f" (and {others})" * bool(others), NO_STATE)


def _model_logits(runner: Executor, whole: Tensor, stepwise: Tensor) -> list[Tensor]:
    with _undisturbed(runner.model) as model:
        state = ModuleState(model)
        steps = _token_by_token(model, stepwise)
        steps = _at_once(model, stepwise) if steps is None else steps
        at_once = _at_once(model, whole)
        if changed := state.changed():
            _check_stateless(runner, model, changed, whole, at_once)
    return [at_once, steps]


def _error(actual: Tensor, expected: Tensor, *, quantile: float = 0.5) -> float:
    """By default the median over rows, which forgives the odd token that rounding sends to another expert."""
    finite = expected.isfinite()
    expected, difference = expected.float().where(finite, 0), (actual.float() - expected).where(finite, 0)
    return (difference.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).quantile(quantile).item()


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


def _check(runner: Executor, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        reason = (
            f"on a probe, the rewritten graph's logits differ from the model's by {error:.1%}. Its forward does"
            " something that a trace does not show"
        )
        advice = "Look for state between calls, or for code that treats a single token or a cache in a way of its own."
        if runner.program.partition.most_loaded:
            advice += " Or it reads an offloaded weight without calling its module: keep that module in memory."
        if runner.options.custom_passes:
            reason += ", or one of custom_passes changes what it computes"
        raise refusal(runner.model, "", reason, advice)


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
    expected = _model_logits(runner, *prompts)
    actual = _packed_logits(runner.unquantized(len(LENGTHS), max(LENGTHS)), [ids[0].tolist() for ids in prompts])
    tolerance = TOLERANCE[min(4, *(cache.dtype.itemsize for cache in runner.program.caches))]
    with runner.ranks.together("the probe"):
        for error in map(_error, actual, expected):
            _check(runner, error, tolerance)
    _check_replay(runner, prompts[1][0].tolist())
