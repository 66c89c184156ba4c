"""Under expert parallelism, a rank multiplies only the rows that are routed to its own experts.

The traced code sends the others through the rank's last expert and then weights them by zero, so that every rank
would do the whole model's arithmetic.
"""

from torch.fx import Graph

from mixpass.compiler.context import Context
from mixpass.ops import routed_matmul
from mixpass.patterns.idle_rows import match_idle_rows

IDLE_ARGUMENT = 5


def skip_idle_rows(graph: Graph, context: Context) -> int:
    nodes = graph.find_nodes(op="call_function", target=routed_matmul) if context.collectives else []
    matches = {node: idle for node in nodes if (idle := match_idle_rows(node, {routed_matmul}))}
    for node, idle in matches.items():
        node.update_arg(IDLE_ARGUMENT, idle)
    return len(matches)
