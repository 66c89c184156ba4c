"""Opens the two ends of the graph: given embeddings may enter, and only the rows that are asked for leave."""

from collections.abc import Callable

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler import markers
from mixpass.compiler.builder import Builder, add_input, prune, replace
from mixpass.patterns.graph import Size, dynamic_dims, is_size, operand, shape, value, varies


def with_embeddings(looked_up: Tensor, given: tuple[Tensor, Tensor] | None) -> Tensor:
    """`given` holds rows of the step, and what stands in for their tokens."""
    return looked_up if given is None else looked_up.index_copy(1, given[0], given[1].to(looked_up)[None])


def keep_rows(x: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`rows` ascend, so if there are as many as x has, they are all of them."""
    return x if rows.shape[0] == x.shape[dim] else x.index_select(dim, rows)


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


def _drop_rows(graph: Graph, length: Size, cuts: list[Node], name: str) -> None:
    """Keeps only the step's rows `name`, from the first of `cuts` that nothing but plain rows of tokens cross."""

    def crossing(cut: Node) -> list[Node]:
        sources = (source for node in graph.nodes if node >= cut for source in node.all_input_nodes if source < cut)
        return [source for source in dict.fromkeys(sources) if varies(source) and not is_size(source)]

    def plain(source: Node) -> bool:
        return isinstance(value(source), Tensor) and length in shape(source)

    cut = next(cut for cut in [*cuts, graph.output_node()] if all(map(plain, crossing(cut))))
    build, rows = Builder(graph), add_input(graph, name, ("step", name))
    for source in crossing(cut):
        with build.before(cut):
            kept = build(keep_rows, source, dynamic_dims(source)[0], rows, example=value(source))
        source.replace_all_uses_with(kept, delete_user_cb=lambda user: user >= cut)


def trim_logits(graph: Graph, length: Size, sees_the_step: Callable[[Node], bool] = lambda _: False) -> None:
    """The graph then returns the logits of `logit_rows`, and the hidden states of `hidden_rows`, which they index.

    It must be token-wise but for the ops that see the whole step. After the last of those, a prompt's earlier tokens
    have done their part, so the last layer's MLP is spared them too.
    """
    output = graph.output_node()
    (logits,) = output.all_input_nodes
    marks = _marked(graph, "hidden_states")
    at_the_head = [marks[-1].next] if marks else []
    output.args = ((logits, operand(marks[-1]) if marks else logits),)
    for node in marks:
        replace(node, operand(node))
    after_attention = [node.next for node in graph.nodes if sees_the_step(node)][-1:]
    _drop_rows(graph, length, after_attention + at_the_head, "hidden_rows")
    logits, hidden_states = operand(output)
    output.args = ((logits,),)
    _drop_rows(graph, length, [cut for cut in at_the_head if cut > hidden_states], "logit_rows")
    output.args = ((*operand(output), hidden_states),)
    prune(graph)
