"""What `deterministic=True` needs besides its kernels: the code between them, recurrent layers, and a check."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixpass import torch_private
from mixpass.compiler.lowering.lower import lower
from mixpass.compiler.lowering.partition import Subgraph
from mixpass.config import MOST_DETERMINISTIC_TOKENS
from mixpass.errors import UnsupportedModelError
from mixpass.hf.model import embedding_shape
from mixpass.hf.recurrent import RecurrentLayer
from mixpass.kernels.invariant import one_thread
from mixpass.runtime.execution.batch import Batch, Chunk
from mixpass.runtime.execution.executor import Executor

INDUCTOR_OPTIONS = {"deterministic": True, "batch_invariant": True, "split_reductions": False}
CHECKED_CHUNKS = (1, 2, 1, 15)  # on both sides of the sizes at which kernels change their tiles


class TokenByToken:
    """A subgraph on ATen's kernels, which round an element by its place in the tensor. So each token runs alone."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph, self._result_dims = subgraph, list[int]()

    def _run(self, operands: Sequence[Tensor], first: int, count: int) -> Any:
        own = list(operands)
        for at, described in enumerate(self._subgraph.operands):
            if (dim := described.token_dim) is not None:
                part = own[at].narrow(dim, first * described.shape[dim], count * described.shape[dim])
                own[at] = part.clone(memory_format=torch.contiguous_format)
        return self._subgraph.module.forward(*own)

    def __call__(self, *operands: Tensor) -> Any:
        pairs = zip(operands, self._subgraph.operands, strict=True)
        tokens = next(x.shape[dim] // each.shape[dim] for x, each in pairs if (dim := each.token_dim) is not None)
        results = [self._run(operands, token, 1) for token in range(tokens)]
        if tokens == 1:
            return results[0]
        if not self._result_dims:
            pairs_of_results = zip(results[0], self._run(operands, 0, 2), strict=True)
            differing = ([a != b for a, b in zip(one.shape, two.shape, strict=True)] for one, two in pairs_of_results)
            self._result_dims = [dims.index(True) for dims in differing]
        return list(map(torch.cat, zip(*results, strict=True), self._result_dims))


def lower_invariantly(subgraphs: list[Subgraph], compiler: str) -> list[Callable[..., Any]]:
    """Inductor's code treats all tokens alike. It is made for one longest step, whatever `batch_max_tokens` is."""
    if compiler == "eager":
        return list(map(TokenByToken, subgraphs))
    known = {name: choice for name, choice in INDUCTOR_OPTIONS.items() if hasattr(torch_private.config, name)}
    with torch_private.config.patch(known):
        return lower([replace(each, in_layer=True) for each in subgraphs], compiler, MOST_DETERMINISTIC_TOKENS)


class StepwiseLayer(RecurrentLayer):
    """A recurrent layer that is called on one token of one request at a time."""

    def advance(self, module: Any, hidden_states: Tensor, states: Sequence[Tensor], fresh: bool = False) -> Tensor:
        outputs = torch.empty_like(hidden_states)
        with one_thread():
            for row, tokens in enumerate(hidden_states):
                own = [state[row, None].clone() for state in states]
                for at, token in enumerate(tokens):
                    outputs[row, at] = super().advance(module, token[None, None].clone(), own, fresh and not at)[0, 0]
                for state, new in zip(states, own, strict=True):
                    state[row] = new[0]
        return outputs

    def can_take_back(self, module: Any) -> bool:
        return False


def check_invariance(runner: Executor) -> None:
    """A prompt's logits must have the same bits in one step, and in small chunks behind another request's."""
    length, vocabulary = sum(CHECKED_CHUNKS), min(runner.vocab_size, embedding_shape(runner.model)[0])
    ids = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    small, parts, start = runner.unquantized(2, length), list[Tensor](), 0
    whole = small.run(Batch([Chunk(ids, 0, [0], 0, length, length)], decodes=0))[0]
    for size in CHECKED_CHUNKS:
        chunks = [Chunk(ids[:3], 0, [0], 0, 3, 1), Chunk(ids[start : start + size], start, [1], 1, length, size)]
        parts.append(small.run(Batch(chunks, decodes=0))[0][1:])
        start += size
    if runner.ranks.any("the check of determinism", not torch.equal(whole.nan_to_num(), torch.cat(parts).nan_to_num())):
        raise UnsupportedModelError(
            "deterministic=True cannot hold for this model: on a probe, its logits change with the batch. Some op in "
            'it picks its algorithm by the number of tokens; compiler="eager" runs such ops one token at a time'
        )
