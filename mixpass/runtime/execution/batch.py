"""What the engine tells the runner about one step."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Chunk:
    """One request's share of a step."""

    tokens: Sequence[int]
    start: int  # position of the first token, and so the number of tokens already cached
    pages: Sequence[int]  # covers at least `start + len(tokens)` tokens
    state_slot: int  # below `max_running_requests`, and this request's alone until it ends or is preempted
    prompt_length: int  # rope that depends on length takes `max(prompt_length, position + 1)`
    logit_rows: int  # how many of the last tokens need logits
    embeddings: Tensor | None = None  # [n, hidden], standing in for the first n tokens
    shift: int = 0  # added to the positions that the model sees
    all_hidden_states: bool = False  # whether the tokens that need no logits must still go through the last layer
    keeps_routing: bool = False
    # These matter to a model with state outside its pages.
    drafts: int = 0  # how many of the request's last tokens, in this chunk or before it, may yet be taken back
    restore: Sequence[int] = ()  # the pages of a snapshot of the state at `start`
    saves: Sequence[tuple[int, Sequence[int]]] = ()  # where to take a snapshot, and the pages for it

    @property
    def hidden_rows(self) -> int:
        return len(self.tokens) if self.all_hidden_states else self.logit_rows


@dataclass(slots=True)
class Batch:
    """The prefill chunks, then the last `decodes` chunks, which decode."""

    chunks: Sequence[Chunk]
    decodes: int
    in_place: int | None = None  # how many of the last chunks skip the prefill workspace, if not those that decode
