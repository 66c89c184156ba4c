"""The states of recurrent layers: one pool for each layer, with a row for each state slot.

A state cannot forget a token, so it never takes in a draft. A drafting request keeps its drafts' inputs instead, and
its next step feeds the accepted ones again, before the new tokens.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixpass.hf.recurrent import RecurrentLayer
from mixpass.runtime.execution.batch import Chunk
from mixpass.runtime.execution.snapshots import Extent, SnapshotStore

RECORDED_STATES = 128  # at once: a call that can be taken back holds a state for each of its rows' tokens


@dataclass(slots=True)
class _Feed:
    """What each layer is fed for one chunk: `replayed` drafts that were accepted, and then the chunk's own tokens."""

    chunk: Chunk
    rows: slice  # of the step
    replayed: int

    @property
    def start(self) -> int:
        return self.chunk.start - self.replayed

    @property
    def length(self) -> int:
        return self.replayed + len(self.chunk.tokens)

    @property
    def kept(self) -> int:
        """How many of the tokens the state takes in."""
        return self.length - self.chunk.drafts

    @property
    def stops(self) -> list[int]:
        """The token counts after which the state is kept or saved."""
        return sorted({self.kept, *(position - self.start for position, _ in self.chunk.saves)} - {0})


def state_parts(layers: Sequence[RecurrentLayer]) -> dict[Hashable, Extent]:
    return {
        (layer.index, number): Extent(state.nbytes, state.device)
        for layer in layers
        for number, state in enumerate(layer.templates)
    }


class RecurrentStates:
    def __init__(self, layers: Sequence[RecurrentLayer], state_slots: int, store: SnapshotStore) -> None:
        self._layers, self._store = {layer.index: layer for layer in layers}, store
        self.pools: dict[int, list[Tensor]] = {}  # by the layer's index
        self._state_slots = state_slots
        self.empty_slots()

    def empty_slots(self) -> None:
        self._row_of, self._slot_in = list(range(self._state_slots)), list(range(self._state_slots))
        self._settled: dict[int, int] = {}  # how many tokens each slot's state has taken in
        self._drafted: dict[int, dict[int, Tensor]] = {}  # the inputs of each slot's drafts, by layer

    def allocate(self) -> None:
        self.pools = {
            index: [state.new_empty(self._state_slots, *state.shape[1:]) for state in layer.templates]
            for index, layer in self._layers.items()
        }

    def start_step(self, chunks: Sequence[Chunk]) -> None:
        self._plain, self._drafting, self._prefills = list[_Feed](), list[_Feed](), list[_Feed]()
        row = 0
        for chunk in chunks:
            slot, size = chunk.state_slot, len(chunk.tokens)
            settled = chunk.start if chunk.restore or not chunk.start else self._settled[slot]
            feed = _Feed(chunk, slice(row, row + size), chunk.start - settled)
            self._settled[slot], row = settled + feed.kept, row + size
            if not (chunk.drafts or feed.replayed):
                self._drafted.pop(slot, None)
                (self._plain if settled and size == 1 else self._prefills).append(feed)
            else:
                (self._drafting if settled and feed.length <= RECORDED_STATES else self._prefills).append(feed)
        self._bring_to_front([feed.chunk.state_slot for feed in self._plain])
        self._plain.sort(key=self._row)
        for chunk in chunks:
            for index in self.pools if chunk.restore else ():
                for number, state in enumerate(self._states(index, chunk.state_slot)):
                    self._store.read((index, number), chunk.restore, state)

    def _row(self, feed: _Feed) -> int:
        return self._row_of[feed.chunk.state_slot]

    def _states(self, index: int, slot: int) -> list[Tensor]:
        return [pool[self._row_of[slot], None] for pool in self.pools[index]]

    def _bring_to_front(self, slots: list[int]) -> None:
        """Moves these slots' states to the first rows, so that they are one view, which a layer updates in place."""
        taken = {self._row_of[slot] for slot in slots}
        gaps = (row for row in range(len(slots)) if row not in taken)
        for row, gap in zip(sorted(row for row in taken if row >= len(slots)), gaps, strict=True):
            for pools in self.pools.values():
                for pool in pools:
                    pool[gap], pool[row] = pool[row], pool[gap].clone()
            moved, other = self._slot_in[row], self._slot_in[gap]
            self._slot_in[gap], self._slot_in[row] = moved, other
            self._row_of[moved], self._row_of[other] = gap, row

    def run(self, module: Any, hidden_states: Tensor) -> Tensor:
        """One layer on the whole step: [tokens, hidden] to the same."""
        layer, outputs = self._layers[module.layer_idx], torch.empty_like(hidden_states)
        if self._plain:
            rows = self._store.index([feed.rows.start for feed in self._plain], hidden_states.device)
            states = [pool[: len(rows)] for pool in self.pools[layer.index]]
            outputs[rows] = layer.advance(module, hidden_states[rows, None], states)[:, 0]
            for feed in self._plain:
                if feed.chunk.saves:
                    self._save(layer, feed, 1, self._states(layer.index, feed.chunk.state_slot))
        together = bool(self._drafting) and layer.can_take_back(module)
        for feeds in self._groups() if together else ():
            inputs = [self._inputs(layer, feed, hidden_states) for feed in feeds]
            for feed, output in zip(feeds, self._run_together(layer, module, feeds, inputs), strict=True):
                outputs[feed.rows] = output[feed.replayed : feed.length]
        for feed in self._prefills if together else (*self._prefills, *self._drafting):
            output = self._run_alone(layer, module, feed, self._inputs(layer, feed, hidden_states))
            outputs[feed.rows] = output[feed.replayed :]
        return outputs

    def _groups(self) -> Iterator[list[_Feed]]:
        size = RECORDED_STATES // max(feed.length for feed in self._drafting)
        return (self._drafting[first : first + size] for first in range(0, len(self._drafting), size))

    def _inputs(self, layer: RecurrentLayer, feed: _Feed, hidden_states: Tensor) -> Tensor:
        inputs, slot = hidden_states[feed.rows], feed.chunk.state_slot
        if feed.replayed:
            inputs = torch.cat([self._drafted[slot][layer.index][: feed.replayed], inputs])
        if feed.chunk.drafts:
            self._drafted.setdefault(slot, {})[layer.index] = inputs[feed.kept :].clone()
        return inputs

    def _run_together(self, layer: RecurrentLayer, module: Any, feeds: list[_Feed], inputs: list[Tensor]) -> Tensor:
        rows = [self._row(feed) for feed in feeds]
        copies = [pool[self._store.index(rows, pool.device)] for pool in self.pools[layer.index]]
        padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
        outputs, after = layer.record(module, padded, copies, {stop for feed in feeds for stop in feed.stops})
        for number, feed in enumerate(feeds):
            for stop in feed.stops:
                self._save(layer, feed, stop, states := [state[number, None] for state in after[stop]])
            if feed.kept:
                for held, state in zip(self._states(layer.index, feed.chunk.state_slot), states, strict=True):
                    held.copy_(state)
        return outputs

    def _run_alone(self, layer: RecurrentLayer, module: Any, feed: _Feed, inputs: Tensor) -> Tensor:
        states, outputs, done = self._states(layer.index, feed.chunk.state_slot), [], 0
        for stop in feed.stops:
            outputs.append(layer.advance(module, inputs[None, done:stop], states, fresh=not feed.start + done))
            self._save(layer, feed, done := stop, states)
        if feed.chunk.drafts:
            outputs.append(layer.advance(module, inputs[None, done:], [state.clone() for state in states]))
        return torch.cat(outputs, dim=1)[0]

    def _save(self, layer: RecurrentLayer, feed: _Feed, stop: int, states: list[Tensor]) -> None:
        for position, pages in feed.chunk.saves:
            for number, state in enumerate(states if position == feed.start + stop else ()):
                self._store.write((layer.index, number), pages, state)
