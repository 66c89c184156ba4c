"""transformers' top-p filter without its sort of the whole vocabulary, which on a CPU can outlast the model's step."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from transformers import TopPLogitsWarper


class _TopP:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.itemsize < 4:
            return self._stock(ids, scores)
        spare, filtered = 1 - self._stock.top_p, scores.new_full(scores.shape, -math.inf)
        for index, (row, chances) in enumerate(zip(scores.numpy(), scores.softmax(-1).numpy(), strict=True)):
            # Tokens below this bound sum to under half of the mass that is removed, so they need no sorting.
            likely = np.flatnonzero(~(chances < spare / (2 * len(row))))
            likely = likely[row[likely].argsort()]
            mass = chances[likely].cumsum(dtype=np.float64)
            chances[likely] = 0  # The rest is summed directly. Subtracting from 1 would round a light tail away.
            going = np.count_nonzero(mass[:-1] + chances.sum() <= spare)
            if going and row[likely[going - 1]] == row[likely[going]]:  # a tie: only torch's sort knows which one goes
                filtered[index] = self._stock(ids, scores[index, None])[0]
            else:
                filtered.numpy()[index, likely[going:]] = row[likely[going:]]
        return filtered


def quicker(processor: Any) -> Any:
    """A processor with the same results, unless the last bits of a softmax decide them."""
    plain = type(processor) is TopPLogitsWarper and processor.min_tokens_to_keep == 1
    return _TopP(processor) if plain and processor.filter_value == -math.inf else processor
