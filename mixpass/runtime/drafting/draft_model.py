"""A second compiled model, with pages of its own, that follows the running requests and drafts for all at once."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixpass.runtime.drafting.cost import StepCost
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.execution.workspace import IN_PLACE_TOKENS, batch_of
from mixpass.runtime.settings import Processor
from mixpass.scheduling.job import MOST_DRAFTS, Job
from mixpass.scheduling.pages import PagePool
from mixpass.scheduling.scheduler import Limits

CACHE_SHARE = 1 / 7  # of the size of the model's own cache, if that took the default share of memory
MOST_LAG = 32  # tokens that gather before the draft model reads those of a request that wants no drafts


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Shadow(Job):
    """A request as the draft model sees it. `computed` never counts a draft: the next step writes over those."""

    prompt_length: int
    processors: Sequence[Processor] = ()
    least_confidence: float = 0.0  # A draft that is less likely than this is the last.
    hidden_start: int = 0
    hidden_states: Tensor = field(default_factory=lambda: torch.empty(0))  # the model's, from `hidden_start` on


class Order(NamedTuple):
    """What a running request asks of the draft model in one step."""

    shadow: Shadow
    ids: list[int]
    prefix_salt: Hashable | None
    computed: int
    state_slot: int
    drafts: int  # 0 if it is only to keep up


class DraftModel:
    """An assistant. With `embed`, a prediction layer: it reads a hidden state, and the embedding of the next token."""

    def __init__(self, model: Any, target: Runner, embed: Any = None) -> None:
        self._embed, self._shift, self._vocab_size = embed, int(embed is not None), target.vocab_size
        page_size, sized = target.options.page_size, target.options.max_cache_tokens is not None
        tokens = target.num_pages * page_size
        sizes: dict[str, Any] = {"max_cache_tokens": tokens, "max_running_requests": target.memory.state_slots}
        own = dataclasses.replace(target.options, **sizes, cuda_graphs=False, deterministic=False, custom_passes=())
        self.runner = Runner(model, own)
        share = CACHE_SHARE * target.cache_bytes_per_token / self.runner.cache_bytes_per_token
        if not sized and share < 1:
            self.runner.resize(max_cache_tokens=max(page_size, int(share * tokens)))
        self.cost = StepCost.of(self.runner)
        self._followed: Limits | None = None
        self._version, self._shadows = self.runner.version, dict[Shadow, None]()
        self.forget()

    def forget(self) -> None:
        for shadow in self._shadows:
            shadow.forget_cache()
        spare = self._followed.spare_pages if self._followed else None
        self.pool, self._shadows = PagePool(self.runner.num_pages, self.runner.options.page_size, spare), {}

    def _learn_ids(self, shadow: Shadow, ids: list[int], own_salt: Hashable | None) -> None:
        most = self.runner.vocab_size - 1  # The model's vocabulary may be padded beyond an assistant's.
        shadow.ids += (min(token, most) for token in ids[len(shadow.ids) + self._shift :])
        salt = own_salt, self.runner.rope_regime(shadow.prompt_length), *ids[: self._shift]
        shadow.prefix_salt = salt if own_salt is not None and self.runner.rewindable else None

    def cached_tokens(self, shadow: Shadow, request: Job) -> int:
        self._learn_ids(shadow, request.ids, request.prefix_salt)
        return len(self.pool.cached_prefix(shadow)) * self.pool.page_size

    def draft(self, orders: Sequence[Order], limits: Limits) -> dict[Shadow, list[int]]:
        """`orders` are those of all running requests. `limits` are the scheduler's, which each restart replaces."""
        going_on = any(order.shadow in self._shadows for order in orders)
        if orders and not (going_on and self._version.guards.hold()):
            self.runner.refresh()
            if self.runner.version != self._version:
                self._followed = None
            self._version = self.runner.version
        if limits is not self._followed:
            self._followed = limits
            self.forget()
        orders = [order for order in orders if order.state_slot < self.runner.memory.state_slots]
        self._hold_pages(orders)
        chunks, guesses = self._catch_up(orders, limits.batch_max_tokens), dict[Shadow, list[int]]()
        by_shadow = {order.shadow: order for order in orders}
        while chunks:
            asked, logits, hidden_states = self._run(chunks)
            tokens, confidences = self._choose(logits, [(by_shadow[each], guesses.get(each, [])) for each in asked])
            chunks = {}
            for shadow, token, confidence, hidden in zip(asked, tokens, confidences, hidden_states, strict=False):
                guesses.setdefault(shadow, []).append(token)
                count, order = len(guesses[shadow]), by_shadow[shadow]
                most = order.drafts if self.runner.rewindable else min(order.drafts, MOST_DRAFTS)
                start = shadow.computed + count - 1
                if count < most and confidence >= shadow.least_confidence and self._grow(shadow, start + 1):
                    chunks[shadow] = self._chunk(shadow, [token], start, 1, hidden[None])
                    chunks[shadow].drafts = count
        return guesses

    def _hold_pages(self, orders: Sequence[Order]) -> None:
        """Holds every cached prefix before any page is taken: the target may have skipped a prompt because of one."""
        running = {order.shadow: order.state_slot for order in orders}
        for shadow in [shadow for shadow in self._shadows if running.get(shadow) != shadow.state_slot]:
            self.pool.release(shadow.pages)
            shadow.forget_cache()
            del self._shadows[shadow]
        for order in orders:
            self._learn_ids(shadow := order.shadow, order.ids, order.prefix_salt)
            if shadow not in self._shadows:
                self._shadows[shadow], shadow.state_slot = None, order.state_slot
                self.pool.hold(cached := self.pool.cached_prefix(shadow))
                shadow.pages.extend(cached)
                shadow.published, shadow.computed = len(cached), len(cached) * self.pool.page_size

    def _grow(self, shadow: Shadow, tokens: int) -> bool:
        needed = self.pool.pages_for(tokens) - len(shadow.pages)
        if fits := needed <= self.pool.available:
            shadow.pages.extend(self.pool.take() for _ in range(needed))
        return fits

    def _catch_up(self, orders: Sequence[Order], budget: int) -> dict[Shadow, Chunk]:
        """The shortest chunks go first. A request that is left behind decodes without drafts until it catches up."""
        chunks, lag = {}, min(MOST_LAG, budget // 2)
        for order in sorted(orders, key=lambda order: order.computed - order.shadow.computed):
            shadow, start = order.shadow, order.shadow.computed
            known = len(shadow.ids) if order.drafts else min(order.computed, len(shadow.ids) - 1)
            if not order.drafts and order.computed > shadow.prompt_length and known - start < lag:
                continue
            end = min(known, start + budget)
            hidden_states = shadow.hidden_states[start - shadow.hidden_start : end - shadow.hidden_start]
            readable = not self._shift or (start >= shadow.hidden_start and len(hidden_states) == end - start)
            if end > start and readable and self._grow(shadow, end):
                logit_rows = int(end == len(shadow.ids))
                chunks[shadow] = self._chunk(shadow, shadow.ids[start:end], start, logit_rows, hidden_states)
                shadow.computed, budget = end, budget - (end - start)
                self.pool.publish(shadow, end)
                if self._shift:
                    shadow.hidden_states, shadow.hidden_start = shadow.hidden_states[end - shadow.hidden_start :], end
        return dict(reversed(chunks.items()))

    def _chunk(self, shadow: Shadow, tokens: list[int], start: int, logit_rows: int, hidden_states: Tensor) -> Chunk:
        given = hidden_states if self._shift else None
        return Chunk(
            tokens, start, shadow.pages, shadow.state_slot, shadow.prompt_length, logit_rows, given, self._shift
        )

    def _run(self, chunks: dict[Shadow, Chunk]) -> tuple[list[Shadow], Tensor, Tensor]:
        """The shadows that asked for logits, with those and their hidden states."""
        if self._embed is not None:
            self._join_embeddings(list(chunks.values()))
        decodes = {
            each: chunk for each, chunk in chunks.items() if len(chunk.tokens) <= min(IN_PLACE_TOKENS, chunk.start)
        }
        prefills = {each: chunk for each, chunk in chunks.items() if each not in decodes}
        chunks, batch = batch_of(prefills | decodes, len(decodes), self.runner.options, self.pool.size)
        logits, _ = self.runner.run(batch)
        return [shadow for shadow, chunk in chunks.items() if chunk.logit_rows], logits, self.runner.hidden_states

    def _join_embeddings(self, chunks: list[Chunk]) -> None:
        hidden_states = torch.cat([chunk.embeddings for chunk in chunks if chunk.embeddings is not None])
        ids = torch.tensor([token for chunk in chunks for token in chunk.tokens]).to(hidden_states.device)
        joined = torch.cat([self._embed(ids).to(hidden_states), hidden_states], dim=1)
        for chunk, rows in zip(chunks, joined.split([len(chunk.tokens) for chunk in chunks]), strict=True):
            chunk.tokens, chunk.embeddings = [0] * len(rows), rows

    def _choose(self, logits: Tensor, rows: list[tuple[Order, list[int]]]) -> tuple[list[int], list[float]]:
        """The likeliest guess is the best one. The request's processors apply, or it would often be rejected."""
        scores = logits[:, : self._vocab_size]
        if any(order.shadow.processors for order, _ in rows):
            missing = self._vocab_size - scores.shape[1]
            scores = torch.nn.functional.pad(scores.float(), (0, missing), value=-torch.inf)
            for number, (order, guesses) in enumerate(rows):
                ids = torch.tensor([order.ids + guesses]).to(scores.device)
                for processor in order.shadow.processors:
                    scores[number] = processor(ids, scores[number, None])[0]
            scores = scores[:, : logits.shape[1]]
        if not any(order.shadow.least_confidence for order, _ in rows):
            return scores.argmax(dim=1).tolist(), [1.0] * len(rows)
        confidences, tokens = scores.softmax(dim=1, dtype=torch.float32).max(dim=1)
        return tokens.tolist(), confidences.tolist()
