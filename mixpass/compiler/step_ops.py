"""The calls that see a whole step, and so run between the compiled subgraphs."""

import operator

from torch import Tensor
from torch.fx import Node

from mixpass.ops import split_attention
from mixpass.ops.sparse import group_tokens, select_keys


def with_embeddings(looked_up: Tensor, given: tuple[Tensor, Tensor] | None) -> Tensor:
    """`given` holds rows of the step, and what stands in for their tokens."""
    return looked_up if given is None else looked_up.index_copy(1, given[0], given[1].to(looked_up)[None])


def keep_rows(x: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`rows` ascend, so if there are as many as x has, they are all of them."""
    return x if rows.shape[0] == x.shape[dim] else x.index_select(dim, rows)


STEP_OPS = {split_attention, select_keys, group_tokens, operator.call, with_embeddings, keep_rows}


def sees_whole_step(node: Node) -> bool:
    return node.target in STEP_OPS
