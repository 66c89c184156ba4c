"""The last check before a program is used: a few small packed steps must agree with the model itself."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mixpass.errors import UnsupportedModelError
from mixpass.model import borrowed
from mixpass.runtime.batch import Batch, Chunk

if TYPE_CHECKING:
    from mixpass.runtime.runner import Runner

LENGTHS = (9, 5)
# For each step: (request, first token, end) of its chunks, and how many of them decode.
STEPS = (([(0, 0, 5)], 0), ([(1, 0, 3), (0, 5, 7)], 0), ([(1, 3, 5), (0, 7, 8)], 1), ([(0, 8, 9)], 1))
# Relative error of a row's logits. In half precision the model's own rounding is most of it.
TOLERANCE = {4: 2e-3, 2: 0.2}


def _packed_logits(runner: "Runner", prompts: list[list[int]]) -> Tensor:
    rows: list[list[Tensor]] = [[] for _ in prompts]
    for spans, decodes in STEPS:
        chunks = [Chunk(prompts[r][start:end], start, [r], r, LENGTHS[r], end - start) for r, start, end in spans]
        logits, _ = runner.run(Batch(chunks, decodes))
        for chunk, part in zip(chunks, logits.split([chunk.logit_rows for chunk in chunks]), strict=True):
            rows[chunk.seat].append(part)
    return torch.cat([part for parts in rows for part in parts])


def probe(runner: "Runner") -> None:
    model = runner.model
    vocabulary = min(runner.vocab_size, model.get_input_embeddings().weight.shape[0])
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(vocabulary, (1, length), generator=generator, device="cpu") for length in LENGTHS]
    with borrowed(model), torch.no_grad():
        outputs = [model(input_ids=ids.to(runner.device), use_cache=False, return_dict=True) for ids in prompts]
    expected = torch.cat([output.logits[0] for output in outputs]).float()
    actual = _packed_logits(
        runner.unquantized(len(LENGTHS), max(LENGTHS)), [ids[0].tolist() for ids in prompts]
    ).float()
    finite = expected.isfinite()
    expected, difference = expected.where(finite, 0), (actual - expected).where(finite, 0)
    errors = difference.norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    # The median forgives the odd token that rounding sends to another expert.
    error = errors.quantile(0.5).item()
    if not error <= TOLERANCE[min(4, *(cache.dtype.itemsize for cache in runner.program.caches))]:
        raise UnsupportedModelError(
            f"mixpass cannot rewrite this model: on a probe, the rewritten graph's logits differ from the model's by "
            f"{error:.1%}. Its forward does something that tracing does not show, such as keeping state between calls."
        )
