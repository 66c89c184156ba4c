"""Points a compiled subgraph's products straight at the C++ kernels, past the Python that picks a backend.

Between two products a CPU's caches hold little but weights, so each line of Python there costs several times as much
as it would in a loop.
"""

from torch.fx import GraphModule

from mixpass import ops
from mixpass.kernels.cpu import backend as cpu
from mixpass.kernels.weights import WeightFormat
from mixpass.patterns.graph import arguments, aten


def _numbers(formats: str) -> list[int]:
    return [number for form in formats.split(",") for number in cpu.format_numbers(WeightFormat.parse(form))]


def call_natively(module: GraphModule) -> GraphModule:
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in (ops.dense_matmul, ops.routed_matmul)]:
        named = arguments(node)
        if named["backend"] != "cpu" or named.get("idle") is not None:
            continue
        with graph.inserting_before(node):
            if node.target is ops.routed_matmul:
                x, experts = (graph.call_function(aten.contiguous.default, (named[name],)) for name in ("x", "experts"))
                node.target = cpu.load().routed_linear
                node.args = x, named["weight"], named["scales"], _numbers(named["form"]), experts
            elif any(named["scales"]) or not cpu.FAST_BF16_MATMUL:  # With AMX, the Python picks by the number of rows.
                x, node.target = graph.call_function(aten.contiguous.default, (named["x"],)), cpu.load().linears
                node.args = x, named["weights"], named["scales"], _numbers(named["formats"]), named["biases"]
    module.recompile()
    return module
