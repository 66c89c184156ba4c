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
            # The tokens under this bar hold under half of what may go between them, so they go in any order.
            likely = np.flatnonzero(~(chances < spare / (2 * len(row))))
            likely = likely[row[likely].argsort()]
            mass = chances[likely].cumsum(dtype=np.float64)
            chances[likely] = 0  # to weigh the rest: taking it from the whole would lose a light tail in rounding
            going = np.count_nonzero(mass[:-1] + chances.sum() <= spare)
            if going and row[likely[going - 1]] == row[likely[going]]:  # only torch's sort knows which of these goes
                filtered[index] = self._stock(ids, scores[index, None])[0]
            else:
                filtered.numpy()[index, likely[going:]] = row[likely[going:]]
        return filtered


def quicker(processor: Any) -> Any:
    """A processor with the same results, unless the last bits of a softmax decide them."""
    plain = type(processor) is TopPLogitsWarper and processor.min_tokens_to_keep == 1
    return _TopP(processor) if plain and processor.filter_value == -math.inf else processor
