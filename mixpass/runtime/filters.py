"""transformers' usual filters with a number for each row, so that unlike rows take one pass through them."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

from mixpass.runtime.settings import ROW_NUMBERS, Processor, SamplingSettings

Column = Callable[[], Tensor]  # [rows, 1], on the device once it is called for


def merged(rows: Sequence[SamplingSettings], send: Callable[[Any], Column]) -> tuple[Processor, ...]:
    """One chain for rows of one `filters_kind`. `send` takes numbers to the device."""
    if len({each.filters_key for each in rows}) == 1:
        return rows[0].filters
    chain = list[Processor]()
    for filters in zip(*(each.filters for each in rows), strict=True):
        numbers = [[getattr(each, ROW_NUMBERS[type(each)])] for each in filters]
        chain.append(partial(_by_row, filters[0], max(numbers)[0], send(numbers)))
    return tuple(chain)


def _by_row(stock: Any, largest: Any, column: Column, ids: Tensor, scores: Tensor) -> Tensor:
    if type(stock) is TemperatureLogitsWarper:
        return scores * column().reciprocal()  # A GPU divides by a plain number in this way.
    if type(stock) is TopKLogitsWarper:
        best = scores.topk(min(largest, scores.shape[1])).values
        least = best.gather(1, column().clamp(max=best.shape[1]).long() - 1)
        return scores.masked_fill(scores < least, stock.filter_value)
    each_row = copy.copy(stock)
    setattr(each_row, ROW_NUMBERS[type(stock)], column())
    return each_row(ids, scores)
