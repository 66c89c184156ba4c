"""What a decode step and a mixed step ask of the GPU, with Inductor and default options.

Attention has the released sizes, so that nothing is copied for alignment. Triton's kernels are counted but not run.
"""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch

import mixpass
from mixpass.ops import warm_up
from mixpass.runtime.execution import runner
from tests import oracle, zoo
from tests.simulator import device

LAYERS = 4  # The first is dense, and the others have experts.
SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 384}
SIZES |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SIZES |= {"intermediate_size": 512, "moe_intermediate_size": 128, "n_routed_experts": 32, "num_experts_per_tok": 8}
SIZES |= {"n_group": 8, "topk_group": 4}


@contextmanager
def dry():
    with (
        patch.object(device, "dry", True),
        patch.object(warm_up, "_require", lambda *_: None),
        patch.object(warm_up, "checked_weights", set()),
        patch.object(runner, "probe", lambda *_: None),
    ):
        yield


def tally(events):
    """A launch is a kernel or a copy, in a graph or not. A host call is one outside a graph, or a graph's replay."""
    kinds = Counter((event.kind, event.in_graph) for event in events)
    direct = kinds["kernel", False] + kinds["copy", False]
    return {
        "launches": direct + kinds["kernel", True] + kinds["copy", True],
        "host_calls": direct + kinds["graph", False],
        "waits": kinds["wait", False],
    }


def step_events(engine, *requests):
    for prompt, settings in requests:
        engine.submit(prompt, **settings)
    with device.logged() as events:
        engine.step()
    return events


def engine_of(layers, **options):
    model = zoo.build("deepseek_v3", seed=1, num_hidden_layers=layers, **SIZES).to("cuda", torch.bfloat16)
    return mixpass.compile(model, max_cache_tokens=1024, **options).engine


def _steps(layers, options):
    engine = engine_of(layers, **options)
    *first, last = ((prompt, {"max_new_tokens": 4, "do_sample": False}) for prompt in oracle.prompts(140, 5, 20))
    step_events(engine, *first)
    return {"decode": step_events(engine), "mixed": step_events(engine, last)}


def count(listed=False, **options):
    """A layer's figures are what one more layer with experts adds."""
    with dry():
        steps, deeper = _steps(LAYERS, options), _steps(LAYERS + 1, options)
    counts = {"layers": LAYERS}
    for name, events in steps.items():
        own, more = tally(events), tally(deeper[name])
        counts[name] = own | {"per_layer": {key: more[key] - own[key] for key in own}}
        if listed:
            counts[name]["events"] = [f"{'  ' * each.in_graph}{each.kind} {each.name}".rstrip() for each in events]
    return counts
