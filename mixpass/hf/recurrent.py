"""Linear-attention layers, which keep a state for each request instead of a cache of tokens.

They run outside the graph, as the model's own module on transformers' own cache layer. Contract: the module reads
nothing but its hidden states and that layer, and treats the rows of a batch separately.
"""

import copy
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from mixpass.hf.model import eval_mode
from mixpass.torch_private import pytree

STATES = ("conv_states", "recurrent_states")
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def cache_argument(module: nn.Module) -> str:
    """The name under which the module takes a cache, or ""."""
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), "")


def _stacked(layers: Sequence[Any]) -> Any:
    batch = copy.copy(layers[0])
    for name in STATES if len(layers) > 1 else ():
        states = (getattr(layer, name) for layer in layers)
        setattr(
            batch,
            name,
            pytree.tree_map(lambda *rows: None if rows[0] is None else torch.cat(rows), *states),
        )
    return batch


def _row(batch: Any, row: int) -> Any:
    """Copies one request's state. A view would keep the whole batch alive until its slot is used again."""
    layer = copy.copy(batch)
    vars(layer).update({name: copy.copy(item) for name, item in vars(batch).items() if isinstance(item, dict)})
    for name in STATES:
        setattr(
            layer,
            name,
            pytree.tree_map_only(Tensor, lambda state: state[row, None].clone(), getattr(batch, name)),
        )
    return layer


@dataclass(frozen=True)
class RecurrentCall:
    empty: Any = field(compare=False)  # a cache that has seen nothing

    def __call__(self, module: Any, step: Mapping[str, Any], hidden_states: Tensor) -> list[Tensor]:
        """Neighbouring chunks of one length, the decodes above all, run as one batch."""
        states, index = step["states"], module.layer_idx
        outputs, row = [], 0
        for (length, fresh), run in itertools.groupby(
            step["chunks"], lambda chunk: (len(chunk.tokens), not chunk.start)
        ):
            keys = [(index, chunk.state_slot) for chunk in run]
            cache = copy.copy(self.empty)
            cache.layers = list(cache.layers)
            cache.layers[index] = (
                copy.deepcopy(cache.layers[index]) if fresh else _stacked([states[key] for key in keys])
            )
            rows = hidden_states[0, row : row + len(keys) * length].unflatten(0, (len(keys), length))
            with eval_mode(module) as evaluating:
                outputs.append(evaluating.forward(rows, **{cache_argument(module): cache}).flatten(0, 1))
            states.update({key: _row(cache.layers[index], at) for at, key in enumerate(keys)})
            row += len(keys) * length
        return [torch.cat(outputs)[None]]


def find_recurrent(model: Any) -> dict[nn.Module, RecurrentCall]:
    """The innermost modules that take a cache, in the layers for which transformers' cache holds only a state."""
    empty = DynamicCache(config=model.config)
    stateful = {i for i, layer in enumerate(empty.layers) if hasattr(layer, STATES[1]) and not hasattr(layer, "keys")}
    takers = (module for module in model.modules() if vars(module).get("layer_idx") in stateful)
    innermost = {module.layer_idx: module for module in takers if cache_argument(module)}
    return dict.fromkeys(innermost.values(), RecurrentCall(empty))
