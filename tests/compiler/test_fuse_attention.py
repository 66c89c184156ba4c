"""What fusing leaves around attention. On a GPU, each part of a `cat` and each copy may be a launch in every layer."""

import torch

from mixpass.patterns.graph import aten, op
from tests import oracle


def test_interleaved_rope_is_joined_whole_and_the_result_is_not_widened():
    model = oracle.one_layer("deepseek_v2").bfloat16()
    before, after = (
        each.module.graph for each in oracle.exact(model).engine.runner.program.partition.subgraphs if each.in_layer
    )
    assert max(len(node.args[0]) for node in before.nodes if op(node) is aten.cat) == 2
    projection = next(node for node in after.nodes if op(node) is aten.mm)
    assert not any(node.kwargs.get("dtype") == torch.float32 for node in after.nodes if node < projection)
