"""Lets the graph take `inputs_embeds`, and compute logits only for the rows that need them."""

from torch import Tensor
from torch.fx import Graph, Node

from mixpass.compiler import markers
from mixpass.compiler.builder import Builder, add_input, prune, replace
from mixpass.compiler.context import Context
from mixpass.compiler.step_ops import keep_rows, sees_whole_step, with_embeddings
from mixpass.patterns.graph import Size, dynamic_dims, is_size, operand, shape, value, varies


def _marked(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.find_nodes(op="call_function", target=markers.mark) if operand(node, 1) == name]


def admit_embeddings(graph: Graph, context: Context) -> int:
    """Given embeddings can stand in for tokens if nothing but the lookup reads the ids."""
    build = Builder(graph)
    lookups = _marked(graph, "embeddings")
    context.takes_embeddings = len(lookups) == 1 and all(user < lookups[0] for user in context.input_ids.users)
    for node in lookups:
        given = add_input(graph, "embeddings", ("step", "embeddings"))
        with build.before(node):
            replace(node, build(with_embeddings, operand(node), given, example=value(node)))
    return len(lookups)


def _drop_rows(graph: Graph, length: Size, cuts: list[Node], name: str) -> None:
    """Drops all but the rows in the input `name`, at the first of `cuts` where each live value has a row a token."""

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


def trim_logits(graph: Graph, context: Context) -> int:
    """The graph then returns the logits of `logit_rows`, and the hidden states of `hidden_rows`, which they index.

    It must be token-wise but for the ops that see the whole step. After the last of those, a prompt's earlier tokens
    affect nothing, so they skip the last layer's MLP too.
    """
    output, length = graph.output_node(), context.captured.length
    (logits,) = output.all_input_nodes
    marks = _marked(graph, "hidden_states")
    at_the_head = [marks[-1].next] if marks else []
    output.args = ((logits, operand(marks[-1]) if marks else logits),)
    for node in marks:
        replace(node, operand(node))
    after_attention = [node.next for node in graph.nodes if sees_whole_step(node)][-1:]
    _drop_rows(graph, length, after_attention + at_the_head, "hidden_rows")
    logits, hidden_states = operand(output)
    output.args = ((logits,),)
    _drop_rows(graph, length, [cut for cut in at_the_head if cut > hidden_states], "logit_rows")
    output.args = ((*operand(output), hidden_states),)
    prune(graph)
    return len(graph.find_nodes(op="call_function", target=keep_rows))
