"""Linear-attention layers, which keep a state for each request instead of a cache of tokens.

They run outside the graph, as the model's own module on transformers' own cache layer. Contract: the module reads
nothing but its hidden states and that layer, and treats the rows of a batch separately.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.utils.import_utils import is_flash_linear_attention_available

from mixpass.hf.model import copy_in_eval_mode, in_eval_mode
from mixpass.torch_private import pytree

STATES = ("conv_states", "recurrent_states")
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
SEGMENT = 128  # tokens. transformers' torch kernels hold about 1 MB for each token at Kimi Linear's sizes.


def cache_argument(module: nn.Module) -> str:
    """The name under which the module takes a cache, or ""."""
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), "")


@dataclass(frozen=True)
class RecurrentCall:
    empty: Any = field(compare=False)  # a cache that has seen nothing

    def __call__(self, module: Any, step: Mapping[str, Any], hidden_states: Tensor) -> list[Tensor]:
        return [step["states"].run(module, hidden_states[0])[None]]


class RecurrentSite(NamedTuple):
    """A recurrent module's path, its call, and the width and dtype of its input."""

    path: str
    call: RecurrentCall
    width: int
    dtype: torch.dtype


def _states(layer: Any) -> list[Tensor]:
    return [state for state in pytree.tree_leaves([getattr(layer, name) for name in STATES]) if state is not None]


def _holding(layer: Any, states: Sequence[Tensor]) -> Any:
    """A copy of a cache layer that holds `states`. Changing it leaves the original as it is."""
    other, given = copy.copy(layer), iter(states)
    for name, item in vars(layer).items():
        if name not in STATES and isinstance(item, dict | Tensor):
            setattr(other, name, item.copy() if isinstance(item, dict) else item.clone())
    for name in STATES:
        setattr(other, name, pytree.tree_map_only(Tensor, lambda _: next(given), getattr(layer, name)))
    return other


def _segment(hidden_states: Tensor) -> int:
    """How many tokens of each row to pass at once."""
    fused = hidden_states.is_cuda and is_flash_linear_attention_available()
    return hidden_states.shape[1] if fused else SEGMENT


class RecurrentLayer:
    """Runs a recurrent module on states that the caller holds, each [rows, ...]. `templates` are one row's states."""

    @torch.no_grad()
    def __init__(self, site: RecurrentSite, module: Any, device: torch.device) -> None:
        self.index, self._empty = module.layer_idx, site.call.empty
        sample = torch.randn(1, 3, site.width, generator=torch.Generator().manual_seed(0), device="cpu")
        self._sample = sample.to(device, site.dtype)
        self._started = copy.deepcopy(self._empty.layers[self.index])
        self._forward(module, self._sample[:, :1], self._started)
        self.templates = _states(self._started)
        self._takes_back: bool | None = None

    def _forward(self, module: Any, hidden_states: Tensor, layer: Any) -> Tensor:
        cache = copy.copy(self._empty)
        cache.layers = list(cache.layers)
        cache.layers[self.index] = layer
        output: Tensor = in_eval_mode(module).forward(hidden_states, **{cache_argument(module): cache})
        return output

    def advance(self, module: Any, hidden_states: Tensor, states: Sequence[Tensor], fresh: bool = False) -> Tensor:
        """Runs the module and updates `states` in place. If `fresh`, it starts from empty states."""
        layer = copy.deepcopy(self._empty.layers[self.index]) if fresh else _holding(self._started, states)
        outputs = [self._forward(module, part, layer) for part in hidden_states.split(_segment(hidden_states), dim=1)]
        for held, state in zip(states, _states(layer), strict=True):
            if state is not held:
                held.copy_(state)
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def record(
        self, module: Any, hidden_states: Tensor, states: Sequence[Tensor], stops: Iterable[int]
    ) -> tuple[Tensor, dict[int, list[Tensor]]]:
        """Gives the outputs, and the states after each of `stops` tokens. It overwrites `states`."""
        layer, length, after = _holding(self._started, states), hidden_states.shape[1], {}
        layer.activate_past_recording(recurrent_states_to_keep=length)
        outputs = self._forward(module, hidden_states, layer)
        for stop in stops:
            (cropped := _holding(layer, _states(layer))).crop(stop - length)
            after[stop] = _states(cropped)
        return outputs, after

    def can_take_back(self, module: Any) -> bool:
        """Whether `record` works. A module that ignores the request to record gives wrong states, and no error."""
        if self._takes_back is None:
            expected, spare = ([state.clone() for state in self.templates] for _ in range(2))
            self.advance(module, self._sample[:, 1:2], expected)
            try:
                actual = self.record(module, self._sample[:, 1:], spare, [1])[1][1]
                pairs = zip(actual, expected, strict=True)
                self._takes_back = all((got - right).norm() <= 0.02 * right.norm() for got, right in pairs)
            except (AttributeError, IndexError, TypeError):
                self._takes_back = False
        return self._takes_back


def find_recurrent(model: Any) -> dict[nn.Module, RecurrentCall]:
    """The innermost modules that take a cache, in the layers for which transformers' cache holds only a state."""
    empty = DynamicCache(config=model.config)
    stateful = {i for i, layer in enumerate(empty.layers) if hasattr(layer, STATES[1]) and not hasattr(layer, "keys")}
    takers = (module for module in model.modules() if vars(module).get("layer_idx") in stateful)
    innermost = {module.layer_idx: module for module in takers if cache_argument(module)}
    return dict.fromkeys(innermost.values(), RecurrentCall(empty))


def _in_segments(forward: Callable[..., Tensor], name: str, empty: Any, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    length = hidden_states.shape[1]
    cache = next((kwargs[key] for key in CACHE_ARGUMENTS if kwargs.get(key) is not None), None)
    count, mask = -(-length // _segment(hidden_states)), kwargs.get("attention_mask")
    packed = any(key.startswith(("cu_seq", "seq_idx")) and item is not None for key, item in kwargs.items())
    if count == 1 or packed or (mask is not None and mask.ndim != 2):
        return forward(hidden_states, **kwargs)
    kwargs = {key: item for key, item in kwargs.items() if key not in CACHE_ARGUMENTS}
    kwargs[name], outputs = copy.deepcopy(empty) if cache is None else cache, []
    for number, part in enumerate(hidden_states.tensor_split(count, dim=1)):
        if mask is not None:
            kwargs["attention_mask"] = mask[:, -length:].tensor_split(count, dim=1)[number]
        outputs.append(forward(part, **kwargs))
    return torch.cat(outputs, dim=1)


def with_segments(model: Any, sites: Sequence[RecurrentSite], tokens: Any) -> Any:
    """The model, or for long `tokens` a copy whose recurrent layers run in segments to save memory. No gradients."""
    if not (sites and isinstance(tokens, Tensor) and tokens.ndim > 1 and tokens.shape[1] > _segment(tokens)):
        return model
    clone = copy_in_eval_mode(model)
    for site in sites:
        module = clone.get_submodule(site.path)
        # It calls a copy of the module. Otherwise the two would form a cycle, which keeps the weights alive.
        forward = copy.copy(module).forward
        module.forward = functools.partial(_in_segments, forward, cache_argument(module), site.call.empty)
    return clone
