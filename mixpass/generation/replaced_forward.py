"""The engine does not call a compiled model's `forward`. So a wrapper around that must be shown to change nothing.

Trainers add such wrappers, for arguments of their own. Each is dry-run on tensors that record any use.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from mixpass.hf.version import Version
from mixpass.hf.wrappers import without_casts_and_moves

CASTS_AND_MOVES = Tensor.to, Tensor.dtype, Tensor.device  # These show nothing of a tensor's values or shape.

_stand_in: ContextVar[Callable[..., Any] | None] = ContextVar("stand_in", default=None)


def interceptable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a dry run put a stub in place of `forward`, beneath whatever wraps it later."""
    return lambda *args, **kwargs: (_stand_in.get() or forward)(*args, **kwargs)


def _is_passthrough(fast: Any) -> bool:
    looks, calls = [], []

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__self__", func) not in CASTS_AND_MOVES:
                looks.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    def watched(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=fast.engine.device).as_subclass(Watched)

    def stand_in(_: Any, *args: Any, **kwargs: Any) -> Any:
        same = not args and kwargs.keys() == given.keys() and all(kwargs[name] is given[name] for name in given)
        calls.append(same and Version(fast.engine.model).structure == before)
        return CausalLMOutputWithPast(logits=logits)

    given: dict[str, Any] = {name: watched(1, 1) for name in ("input_ids", "attention_mask", "position_ids")}
    given |= {"use_cache": True, "return_dict": True}
    logits, before = watched(1, 1, 1, dtype=torch.float32), Version(fast.engine.model).structure
    token = _stand_in.set(stand_in)
    try:
        with torch.no_grad():
            return fast.forward(**given).logits is logits and calls == [True] and not looks
    except Exception:  # The wrapper needs a real call, so transformers' loop must run it.
        return False
    finally:
        _stand_in.reset(token)


def replaced_forward(fast: Any) -> Any:
    """What a caller has put in place of `fast.forward`, or None if generating without it gives the same."""
    inner = without_casts_and_moves(fast.forward)
    return None if getattr(inner, "__func__", inner) is type(fast).forward or _is_passthrough(fast) else fast.forward
