"""The few conventions of transformers that a model of the user's own must follow."""

from typing import Any

from mixpass.compiler.trace.source import class_line
from mixpass.patterns.graph import Scope


def broken_convention(model: Any) -> tuple[Scope, str, str] | None:
    """Where, what is missing, and what to do."""
    config = model.config.get_text_config(decoder=True)
    if not hasattr(config, "num_hidden_layers"):
        advice = 'Set it, or name yours in the class: attribute_map = {"num_hidden_layers": "n_layer"}.'
        reason = "it has no num_hidden_layers, which transformers' generate needs too"
        return Scope("config", class_line(type(config))), reason, advice
    try:
        model.get_input_embeddings()
    except NotImplementedError:
        advice = "Give the class a method get_input_embeddings() that returns the module which looks up the tokens."
        return Scope(type(model).__name__, class_line(type(model))), "transformers cannot find its embedding", advice
    return None
