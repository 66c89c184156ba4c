"""Removes the in-place ops that functionalization misses: those on weights alone, as in `(a @ b).mul_(scale)`."""

from torch.fx import Graph, Node

from mixpass.compiler.builder import Builder, mark_varying, replace
from mixpass.patterns.graph import aten, op_name, operand, value
from mixpass.torch_private import schema_of


def _is_temporary(node: Node) -> bool:
    """Whether the node's memory is read by its one user only, and so may as well not be written in place."""
    if node.op != "call_function" or len(node.users) != 1 or not hasattr(node.target, "is_view"):
        return False
    return _is_temporary(operand(node)) if node.target.is_view or op_name(node) == "_unsafe_view" else True


def out_of_place(graph: Graph) -> None:
    mark_varying(graph)
    build = Builder(graph)
    for node in list(graph.nodes):
        schema = schema_of(node.target)
        if schema and schema.is_mutable and op_name(node).endswith("_") and _is_temporary(operand(node)):
            functional = getattr(getattr(aten, op_name(node)[:-1], None), schema.overload_name or "default", None)
            if functional is not None:
                with build.before(node):
                    replace(node, build.cast(build(functional, *node.args, **node.kwargs), value(node).dtype))
