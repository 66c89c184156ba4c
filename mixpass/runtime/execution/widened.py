"""The few packed weights that a program reads in their plain form, such as the up-projection that attention absorbs."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from mixpass import ops


class Widened:
    """Weights are bound again for every call. Those that are frozen are widened only the first time."""

    def __init__(self) -> None:
        self._frozen: set[int] = set()
        self._kept: dict[Hashable, tuple[Tensor, ...]] = {}
        self._earlier = self._kept

    def rebind(self, frozen: Sequence[Any]) -> None:
        self._frozen, self._earlier, self._kept = set(map(id, frozen)), self._kept, {}

    def dequantize(self, codes: Tensor, scales: Tensor, *settings: Any) -> Tensor:
        if id(codes) not in self._frozen or codes.is_inference():
            return ops.dequantize(codes, scales, *settings)
        key = codes.data_ptr(), codes._version, scales.data_ptr(), scales._version, *settings
        # An entry holds its sources, so that their addresses are not used again.
        self._kept[key] = self._earlier.get(key) or (ops.dequantize(codes, scales, *settings), codes, scales)
        return self._kept[key][0]
