"""Runs requests on the engine and on the unmodified model, and compares them."""

import functools

import torch

import mixpass
from tests import zoo


@functools.cache
def shared_model(name):
    """One object for each family. Do not change it."""
    return zoo.build(name)


def one_layer(name="deepseek_v3", **overrides):
    return zoo.build(name, **{"num_hidden_layers": 1, **overrides})


@functools.cache
def smallest(name):
    """The fewest layers that have all of the family's kinds of state. Do not change it."""
    layers = {
        "deepseek_v32": {"mlp_layer_types": ["dense"]},
        "deepseek_v4": {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]},
        "kimi_linear": {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2},
    }
    return one_layer(name, **layers[name])


def exact(model, **options):
    defaults = {"kv_cache_dtype": "auto", "backend": "reference", "compiler": "eager", "enable_prefix_caching": False}
    return mixpass.compile(model, **defaults | options)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(zoo.VOCAB, (length,), generator=generator).tolist() for length in lengths]


def greedy(model, prompt, new):
    """The new tokens and their logits, from `generate` on one prompt alone."""
    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, max_new_tokens=new, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return out.sequences[0, len(prompt) :].tolist(), torch.cat(out.logits)


def staggered(engine, batch, new):
    """The same from the engine, with a prompt arriving every other step so that prefills meet decodes."""
    requests = []
    for prompt in batch:
        requests.append(engine.submit(prompt, max_new_tokens=new, do_sample=False, output_logits=True))
        engine.step()
        engine.step()
    while engine.busy:
        engine.step()
    assert engine.stats.used_pages == 0
    return [(request.tokens, torch.stack([row.flatten() for row in request.logits])) for request in requests]


def assert_same(actual, expected):
    for (tokens, logits), (expected_tokens, expected_logits) in zip(actual, expected, strict=True):
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)


def assert_generates_alike(model, lengths=(23, 5, 14), new=6, **options):
    batch = prompts(*lengths)
    fast = exact(model, **{"batch_max_tokens": 7} | options)
    assert_same(staggered(fast.engine, batch, new), [greedy(model, prompt, new) for prompt in batch])
    return fast


def together(engine, batch, lengths):
    requests = [
        engine.submit(prompt, max_new_tokens=new, do_sample=False, output_logits=True)
        for prompt, new in zip(batch, lengths, strict=True)
    ]
    engine.run_until(lambda: not engine.busy)
    return [(request.tokens, torch.stack(request.logits)) for request in requests]


def assert_right(model, request):
    assert request.error is None
    if request.logits:
        with torch.no_grad():
            expected = model(torch.tensor([request.ids[:-1]]), use_cache=False).logits[0, request.prompt_length - 1 :]
        torch.testing.assert_close(torch.stack([row.flatten() for row in request.logits]), expected, atol=1e-4, rtol=0)


def routing_of(model, ids):
    """What each block's experts are given in the model's own forward."""
    seen, blocks = [], [module for path, module in model.named_modules() if path.endswith(".experts")]
    hooks = [each.register_forward_pre_hook(lambda _, args: seen.append(args[1])) for each in blocks]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).sort().values
