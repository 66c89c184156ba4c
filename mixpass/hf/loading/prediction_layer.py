"""Loads a checkpoint's multi-token prediction layer as a model of one layer, which compiles like any other."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mixpass.errors import ConfigError
from mixpass.hf.loading.pretrained import FOUND_BY, load_model
from mixpass.hf.placement import placement_of
from mixpass.hf.transformers_private import commit_of

STAND_INS = 64  # rows of the table that the trace and the probe look up. A step is always given its embeddings.


class Projection(nn.Module):
    """Stands in for the embedding table. An input row is the next token's embedding, then the model's hidden state."""

    def __init__(self, layer: Any, stand_ins: nn.Embedding, hidden_first: bool) -> None:
        super().__init__()
        self.stand_ins, self.hidden_first = stand_ins, hidden_first
        self.enorm, self.hnorm, self.eh_proj = layer.enorm, layer.hnorm, layer.eh_proj

    def forward(self, ids: Tensor) -> Tensor:
        embeddings, hidden_states = self.stand_ins(ids).chunk(2, dim=-1)
        parts = [self.enorm(embeddings), self.hnorm(hidden_states)]
        projected: Tensor = self.eh_proj(torch.cat(parts[::-1] if self.hidden_first else parts, dim=-1))
        return projected


def _one_layer_config(model: Any, hub: dict[str, Any]) -> Any:
    config = copy.deepcopy(model.config)
    for name, item in list(vars(config).items()):
        if isinstance(item, list) and len(item) == config.num_hidden_layers:  # a setting for each layer
            own = ["full"] if name == "indexer_types" else getattr(config, f"mtp_{name}", None)
            setattr(config, name, own[:1] if own else item[-1:])
    config.num_hidden_layers, config.tie_word_embeddings = 1, False
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = 0
    # These fields describe the loaded model, which may be packed or sharded differently from the files.
    for name in ("quantization_config", "distributed_config", "architectures"):
        vars(config).pop(name, None)
    if stored := PreTrainedConfig.get_config_dict(model.name_or_path, **hub)[0].get("quantization_config"):
        config.quantization_config = stored
    return config


def _one_layer_class(base: Any, number: int) -> Any:
    class OneLayer(base):
        """Loads the prediction layer under the checkpoint's names. `arrange` then turns it into a decoder."""

        _keys_to_ignore_on_load_unexpected = (".",)
        lm_head: nn.Module

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            decoder = self.get_decoder()
            (layer,), size = decoder.layers, config.hidden_size
            layer.enorm, layer.hnorm = copy.deepcopy(decoder.norm), copy.deepcopy(decoder.norm)
            layer.eh_proj = nn.Linear(2 * size, size, bias=False)
            layer.shared_head = nn.ModuleDict({"norm": decoder.norm})
            decoder.layers = nn.ModuleDict({str(number): layer})
            decoder.embed_tokens = decoder.norm = self.lm_head = nn.Identity()

        def arrange(self, stand_ins: nn.Embedding, head: nn.Module) -> None:
            decoder = self.get_decoder()
            layer = decoder.layers[str(number)]
            hidden_first = getattr(self.config, "mtp_hidden_states_first", False)
            decoder.embed_tokens = Projection(layer, stand_ins, hidden_first).eval()
            decoder.layers, decoder.norm, self.lm_head = nn.ModuleList([layer]).eval(), layer.shared_head.norm, head
            del layer.enorm, layer.hnorm, layer.eh_proj, layer.shared_head

        def get_input_embeddings(self) -> nn.Module:
            lookup: nn.Module = self.get_decoder().embed_tokens
            return getattr(lookup, "stand_ins", lookup)

    # transformers looks up a checkpoint's key conversions by the class's name and module.
    OneLayer.__name__, OneLayer.__module__ = base.__name__, base.__module__
    return OneLayer


def load_prediction_layer(model: Any, backend: str = "auto") -> Any:
    """Loads the layer, packed and sharded as `model` is. It shares the model's output head."""
    if not model.name_or_path:
        raise ConfigError("the model was not loaded from one")
    if model.config.get_text_config() is not model.config:
        raise ConfigError("those of an image-text model are not supported")
    for file in getattr(getattr(model, "prediction_layer_files", None), "files", ()):
        file.check()
    hub = {"revision": commit_of(model.config)} | FOUND_BY.get(model, {})
    head, placement = model.get_output_embeddings(), placement_of(model)
    device = placement.devices.get("lm_head", placement.main)
    sharding = getattr(model.config, "distributed_config", None)
    packing = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    place = {"distributed_config": sharding} if sharding else {"device_map": None if device.type == "cpu" else device}
    layer = load_model(
        model.name_or_path,
        getattr(packing, "weights", None),
        backend,
        model_class=_one_layer_class(type(model), model.config.num_hidden_layers),
        config=_one_layer_config(model, hub),
        key_mapping={r"\.final_layernorm\.": ".shared_head.norm."},
        dtype=model.dtype,
        **place,
        **hub,
    )
    rows = torch.randn(STAND_INS, 2 * model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    layer.arrange(nn.Embedding.from_pretrained(rows.to(device, model.dtype)), head)
    return layer
