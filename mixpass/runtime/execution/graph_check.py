"""The warm-up's proof of CUDA graphs on the user's own GPU: a few replayed steps must agree with plain ones."""

from collections.abc import Callable

from torch import Tensor

from mixpass.errors import MixpassError
from mixpass.runtime.execution.batch import Batch, Chunk

# A prefill, a mixed step and two decode steps, as each chunk's request, first token and end. Their rows fill a bucket,
# so both ways launch the same matmuls, and seldom differ at all.
STEPS = ([(0, 0, 4)], [(1, 0, 3), (0, 4, 5)], [(0, 5, 6), (1, 3, 4)], [(0, 6, 7), (1, 4, 5)])
LENGTH = 7
TOLERANCE = {4: 2e-3, 2: 0.03}  # of a row's logits, by the size of the model's floats


def trial_batches(num_pages: int, page_size: int, requests: int, vocab_size: int) -> list[Batch]:
    """They overwrite the cache's first pages. A small engine gets as much of them as it can hold."""
    pages = min(num_pages, -(-LENGTH // page_size))
    requests, batches = min(requests, num_pages // pages), []
    for spans in STEPS:
        chunks = []
        for request, start, end in spans:
            if request < requests and start < (end := min(end, pages * page_size)):
                tokens = [(1 + at + LENGTH * request) % vocab_size for at in range(start, end)]
                own = range(request * pages, (request + 1) * pages)
                chunks.append(Chunk(tokens, start, own, request, 0, len(tokens)))
        if chunks:
            batches.append(Batch(chunks, decodes=sum(chunk.start > 0 for chunk in chunks)))
    return batches


def check_replays(
    batches: list[Batch], replayed: Callable[[Batch], Tensor], plain: Callable[[Batch], Tensor], itemsize: int
) -> None:
    """The replays come first, or the plain steps' keys would hide a write to the cache that a graph lacks."""
    results = list(map(replayed, batches))
    for batch, logits in zip(batches, results, strict=True):
        actual, expected = (each.float().nan_to_num(0, 0, 0) for each in (logits, plain(batch)))
        error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).max())
        if not error <= TOLERANCE[min(4, itemsize)]:
            kind = "decode" if batch.decodes == len(batch.chunks) else "piecewise"
            raise MixpassError(f"the logits of a replayed {kind} step differ from the plain step's by {error:.1%}")
