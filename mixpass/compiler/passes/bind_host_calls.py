"""Replaces the marker of each module that runs outside the graph with a call to that module."""

import operator

from torch.fx import Graph

from mixpass.compiler import markers
from mixpass.compiler.builder import Builder, add_input, prune, replace
from mixpass.compiler.context import Context
from mixpass.compiler.report import Finding
from mixpass.compiler.trace.host_calls import OF_THE_BATCH
from mixpass.compiler.trace.untraced import UntracedCall
from mixpass.hf.recurrent import RecurrentCall, RecurrentSite
from mixpass.patterns.graph import Refusal, operand, shape, value
from mixpass.patterns.tokenwise import Unproved


def bind_host_calls(graph: Graph, context: Context) -> int:
    build, nodes = Builder(graph), graph.find_nodes(op="call_function", target=markers.opaque)
    for node in nodes:
        path, number = str(node.meta["scope"]), operand(node, 2)
        if number == OF_THE_BATCH:
            raise Unproved(node, "it returns a value for all of its tokens together, which the logits depend on")
        call = context.captured.calls[number]
        if not isinstance(call, UntracedCall) and shape(operand(node)[0])[:2] != (1, context.captured.length):
            raise Refusal(node, "it runs outside the graph, so it must be given one row for each token")
        if isinstance(call, RecurrentCall):
            hidden_states = value(operand(node)[0])
            context.recurrent.append(RecurrentSite(path, call, int(hidden_states.shape[-1]), hidden_states.dtype))
            context.report.findings.append(Finding(path))
        function = add_input(graph, f"host_call_{number}", ("calls", number))
        module = add_input(graph, path.replace(".", "_"), ("modules", path))
        step = add_input(graph, "step", ("step", None))
        with build.before(node):
            replace(node, build(operator.call, function, module, step, *operand(node), example=value(node)))
    prune(graph)
    return len(nodes)
