"""Adds a pass to `mixpass.compile`: an MLP's `silu(gate) * up` becomes one operator of ours."""

import torch
from torch import Tensor
from torch.fx import Graph

import mixpass
from mixpass.compiler.builder import Builder, replace
from mixpass.compiler.context import Context
from mixpass.hf.demo_model import demo_model_folder
from mixpass.patterns.graph import aten, op, operand, shape


# mixpass refuses an op that might mix tokens. This tag is our word that it does not.
@torch.library.custom_op("example::swiglu", mutates_args=(), tags=[torch.Tag.pointwise])
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate).mul_(up).contiguous()


swiglu.register_fake(lambda gate, up: gate.new_empty(gate.shape))


def fuse_swiglu(graph: Graph, context: Context) -> int:
    """Like every pass, it changes the graph in place and returns its number of matches."""
    build, matches = Builder(graph), 0
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        silu, up = node.args
        if op(silu) is aten.silu and op(up) and shape(silu) == shape(up):
            with build.before(node):
                replace(node, build(torch.ops.example.swiglu.default, operand(silu), up))
            matches += 1
    return matches


if __name__ == "__main__":
    model = mixpass.load(demo_model_folder(), custom_passes=[fuse_swiglu])
    print(mixpass.explain(model, passes=True))
    print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8))
