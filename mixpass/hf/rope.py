"""Rope whose frequencies depend on the sequence's length: transformers' "longrope" and "dynamic" types.

Such a module looks at the largest position that it is given, which in a packed step is some other request's. It is
therefore called outside the graph, once for each group of tokens whose own lengths give the same frequencies.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixpass.torch_private import buffers_of, shallow_copy


def _rope_types(module: Any) -> dict[str | None, str]:
    """The module's rope types that depend on length, by layer type, or under None if all layers share one."""
    types = vars(module).get("rope_type", {}) if isinstance(module, torch.nn.Module) else {}
    types = {None: types} if isinstance(types, str) else types
    return {layers: name for layers, name in types.items() if name == "longrope" or "dynamic" in name}


def depends_on_length(module: Any) -> bool:
    return bool(_rope_types(module))


def is_cached_by_rope(module: Any, attribute: str) -> bool:
    """Whether the module's own forward rewrites this attribute whenever the length changes."""
    return attribute.endswith(("max_seq_len_cached", "inv_freq")) and depends_on_length(module)


def regime(module: Any, length: int) -> Hashable:
    """A key that is equal for lengths with the same frequencies. Each key covers one range of lengths."""
    parameters = module.config.rope_parameters
    return tuple(
        length > (parameters[layers] if layers else parameters)["original_max_position_embeddings"]
        if name == "longrope"
        else max(length, module.original_max_seq_len)
        for layers, name in _rope_types(module).items()
    )


def private_copy(module: Any, device: str | None = None) -> Any:
    """A copy of a rope module with its own buffers, which its forward overwrites."""
    return shallow_copy(module, buffers={name: each.to(device, copy=True) for name, each in buffers_of(module).items()})


def _at_length(
    module: Any, call: Callable[[Any, Tensor], list[Tensor]], positions: Tensor, length: int
) -> list[Tensor]:
    clone = private_copy(module)
    if any(name != "longrope" for name in _rope_types(module).values()):
        call(clone, positions.new_zeros(1, 1))  # a short sequence makes dynamic rope forget a longer one
    return [table[:, :-1] for table in call(clone, torch.nn.functional.pad(positions, (0, 1), value=length - 1))]


def rope_tables(
    module: Any, call: Callable[[Any, Tensor], list[Tensor]], positions: Tensor, lengths: NDArray[np.integer]
) -> list[Tensor]:
    """What `call(module, positions [1, T])` gives, each [1, T, width], when token `t` has `lengths[t]`."""
    longest = int(lengths.max())
    tables = [table.contiguous() for table in _at_length(module, call, positions, longest)]
    if regime(module, int(lengths.min())) != regime(module, longest):
        groups = {regime(module, length): length for length in np.unique(lengths).tolist()}
        below = 0
        for length in list(groups.values())[:-1]:
            rows = torch.from_numpy(np.flatnonzero((lengths > below) & (lengths <= length))).to(positions.device)
            for table, part in zip(tables, _at_length(module, call, positions[:, rows], length), strict=True):
                table[:, rows] = part
            below = length
    return tables
