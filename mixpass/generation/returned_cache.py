"""The cache in `generate`'s output. It costs nothing until it is read, and the engine can continue from it unread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixpass.generation.forward import READING_A_CACHE, DeferredCache
from mixpass.generation.rows import GenerateCall
from mixpass.hf.model import borrowed
from mixpass.hf.ranks import ranks_of
from mixpass.hf.recurrent import RecurrentSite, with_segments


@dataclass(eq=False)
class CacheFill:
    """Fills transformers' cache with all of a call's tokens but the last, which the model never read."""

    model: Any
    name: str  # the forward's keyword for its cache
    empty: Any
    embeddings: Tensor | None  # these stand for the prompt, and `ids` follow them
    ids: Tensor
    mask: Tensor
    recurrent: Sequence[RecurrentSite] = ()

    @classmethod
    def of(cls, call: GenerateCall, sequences: Tensor, name: str, empty: Any) -> "CacheFill":
        width = call.input_ids.shape[1]
        mask = pad(call.prompt_mask.long(), (0, sequences.shape[1] - width - 1), value=1).to(sequences.device)
        embeddings = None if call.embeddings is None else call.embeddings.detach().clone()
        ids = sequences[:, 0 if embeddings is None else width : -1].clone()
        return cls(call.engine.model, name, empty, embeddings, ids, mask, call.engine.recurrent)

    def __call__(self) -> Any:
        ranks_of(self.model).meet(READING_A_CACHE)
        inputs = {"input_ids": self.ids}
        if self.embeddings is not None:
            inputs = {"inputs_embeds": torch.cat([self.embeddings, self.model.get_input_embeddings()(self.ids)], 1)}
        inputs |= {"attention_mask": self.mask, "position_ids": (self.mask.cumsum(1) - 1).clamp(min=0)}
        with borrowed(with_segments(self.model, self.recurrent, self.mask)) as model:
            model(**inputs, **{self.name: self.empty}, use_cache=True, logits_to_keep=1)
        return self.empty


def adds_nothing(cache: Any, model: Any, input_ids: Tensor | None, given: dict[str, Any]) -> bool:
    """Whether this is an unread cache from `generate`, and the call repeats all the tokens that it stands for."""
    fill = cache._fill if isinstance(cache, DeferredCache) else None
    if not isinstance(fill, CacheFill) or fill.model is not model or fill.embeddings is not None:
        return False
    if input_ids is None or any(given.get(name) is not None for name in ("inputs_embeds", "custom_generate")):
        return False
    mask, width = given.get("attention_mask"), fill.ids.shape[1]
    mask = torch.ones_like(input_ids) if mask is None else mask
    return (
        mask.shape == input_ids.shape
        and input_ids.shape[1] > width
        and input_ids[:, :width].tolist() == fill.ids.tolist()
        and mask[:, :width].tolist() == fill.mask.tolist()
    )
