"""Adds a pattern to Inductor with the toolkit: soft-capping, `cap * tanh(x / cap)`, becomes one operator of ours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder
from mixpass.inductor import PatternPass
from mixpass.patterns.graph import Refusal, aten, op, operand, scalar_factor


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(x: Tensor, cap: float) -> Tensor:
    print(f"soft_cap runs, with a cap of {cap}")
    return x.div(cap).tanh_().mul_(cap)


soft_cap.register_fake(lambda x, cap: torch.empty_like(x))


@dataclass(frozen=True)
class SoftCapMatch:
    x: Node
    cap: float


def match_soft_cap(node: Node) -> SoftCapMatch | Refusal | None:
    """A matcher only reads the graph. It gives None where nothing is like its pattern, and a reason for a near-miss."""
    if (cap := scalar_factor(node)) is None or op(tanh := operand(node)) is not aten.tanh:
        return None
    if not math.isclose(cap * (scalar_factor(operand(tanh)) or math.nan), 1):
        return Refusal(node, "it does not divide by the number that it multiplies by")
    return SoftCapMatch(operand(operand(tanh)), float(cap))


class SoftCapPass(PatternPass):
    def rewrite(self, graph: Graph) -> list[Node]:
        build, added = Builder(graph), []
        for node in list(graph.nodes):
            match = match_soft_cap(node)
            if isinstance(match, Refusal):
                print(f"left alone: {match.reason}")
            elif match:
                with build.before(node):
                    added.append(build(torch.ops.example.soft_cap.default, match.x, match.cap))
                node.replace_all_uses_with(added[-1])
        return added


def capped_twice(x: Tensor) -> Tensor:
    return 30 * torch.tanh(x / 30) + 5 * torch.tanh(x / 2)


if __name__ == "__main__":
    logits = 40 * torch.randn(4, 16)
    fast = torch.compile(capped_twice, options={"joint_custom_pre_pass": SoftCapPass()})
    torch.testing.assert_close(fast(logits), capped_twice(logits))
