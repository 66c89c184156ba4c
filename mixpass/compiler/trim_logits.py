"""Opens the two ends of the graph: given embeddings may enter, and only the rows that need logits reach the head."""

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler import markers
from mixpass.compiler.builder import Builder, add_input, prune, replace
from mixpass.patterns.graph import Size, dynamic_dims, is_size, operand, shape, value, varies


def with_embeddings(looked_up: Tensor, given: tuple[Tensor, Tensor] | None) -> Tensor:
    """`given` holds rows of the step, and what stands in for their tokens."""
    return looked_up if given is None else looked_up.index_copy(1, given[0], given[1].to(looked_up)[None])


def keep_rows(x: Tensor, dim: int, rows: Tensor) -> Tensor:
    return x.index_select(dim, rows)


def _marked(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.find_nodes(op="call_function", target=markers.mark) if operand(node, 1) == name]


def admit_embeddings(graph: Graph, input_ids: Node) -> bool:
    """Returns whether given embeddings can stand in for tokens: nothing but the lookup may read the ids."""
    build = Builder(graph)
    lookups = _marked(graph, "embeddings")
    possible = len(lookups) == 1 and all(user < lookups[0] for user in input_ids.users)
    for node in lookups:
        given = add_input(graph, "embeddings", ("step", "embeddings"))
        with build.before(node):
            replace(node, build(with_embeddings, operand(node), given, example=value(node)))
    return possible


def trim_logits(graph: Graph, length: Size) -> None:
    """The graph then returns those logits, and every row's hidden state. It must be token-wise."""
    build = Builder(graph)
    output = graph.output_node()
    (logits,) = output.all_input_nodes
    heads = _marked(graph, "hidden_states")
    hidden_states = operand(heads[-1]) if heads else logits
    cut = heads[-1].next if heads else output
    for node in heads:
        replace(node, operand(node))

    def crossing(cut: Node) -> list[Node]:
        sources = (source for node in graph.nodes if node >= cut for source in node.all_input_nodes if source < cut)
        return [source for source in dict.fromkeys(sources) if varies(source) and not is_size(source)]

    if not all(isinstance(value(source), Tensor) and length in shape(source) for source in crossing(cut)):
        cut = output
    rows = add_input(graph, "logit_rows", ("step", "logit_rows"))
    for source in crossing(cut):
        with build.before(cut):
            kept = build(keep_rows, source, dynamic_dims(source)[0], rows, example=value(source))
        source.replace_all_uses_with(kept, delete_user_cb=lambda user: user >= cut)
    output.args = ((*output.all_input_nodes, hidden_states),)
    prune(graph)
