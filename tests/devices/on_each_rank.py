"""What `test_ranks.py` runs in each of its processes. The oracle is the unsharded model, in the same process."""

import functools
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from transformers.distributed import DistributedConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import mixpass
from mixpass import cli, ops
from mixpass.compiler.trace import capture
from mixpass.hf.loading.pretrained import load_model
from mixpass.kernels.layout import CacheLayout
from mixpass.patterns.graph import arguments
from mixpass.runtime.execution import probe, runner
from tests import oracle
from tests.agreement import EXACT, PROMPTS

FOLDER, QUESTIONS = Path(sys.argv[1]), sys.argv[2:]
EXAMPLES = Path(__file__).parents[2] / "examples"
BATCH = oracle.prompts(23, 5)


def load(name, **sharding):
    config = DistributedConfig(**sharding) if sharding else None
    return hf.AutoModelForCausalLM.from_pretrained(FOLDER / name, distributed_config=config)


def example(name, *arguments):
    exactly = functools.partial(mixpass.compile, compiler="eager", kv_cache_dtype="auto", page_size=4)
    argv = [name, *map(str, arguments), "--max-new-tokens", "5"]
    with mock.patch.object(sys, "argv", argv), mock.patch.object(mixpass, "compile", exactly):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def on_both(item):
    items = [None, None]
    dist.all_gather_object(items, item)
    return items


def assert_common(item):
    first, second = on_both(item)
    assert first == second, (first, second)


def assert_generates_as(fast, whole):
    oracle.assert_same(oracle.staggered(fast.engine, BATCH, 4), [oracle.greedy(whole, prompt, 4) for prompt in BATCH])


def skips_the_other_ranks_experts(fast):
    nodes = [
        node for subgraph in fast.engine.runner.program.partition.subgraphs for node in subgraph.module.graph.nodes
    ]
    (ids,) = (arguments(node)["ids"] for node in nodes if node.target is ops.fused_experts)
    return arguments(ids).get("value") == -1


def equals_the_whole_model(fast, whole):
    assert skips_the_other_ranks_experts(fast)
    assert_generates_as(fast, whole)
    request = fast.engine.submit(BATCH[1], max_new_tokens=2, return_routed_experts=True)
    assert len(list(request.stream())) == 2
    assert torch.equal(request.routed_experts.sort().values, oracle.routing_of(whole, request.ids[:-1]))
    assert [kind.heads for kind in fast.engine.runner.program.kinds] == [2]  # of 4
    with torch.no_grad():
        ours, theirs = fast(PROMPTS), whole(PROMPTS)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    caches = [[layer.keys for layer in list(out.values())[-1].layers] for out in (ours, theirs)]
    torch.testing.assert_close(*caches, atol=1e-4, rtol=0)


def samples_alike(fast, whole):
    sampling = {"do_sample": True, "max_new_tokens": 6}
    torch.manual_seed(0)
    expected = whole.generate(PROMPTS, **sampling)
    torch.manual_seed(dist.get_rank())
    assert torch.equal(fast.generate(PROMPTS, **sampling), expected)
    drawn = [each.generated_tokens for each in fast.generate_batch([BATCH[1]] * 2, **sampling).values()]
    assert_common(drawn)
    assert drawn[0] != drawn[1]
    with pytest.warns(UserWarning, match="beam sample"):
        assert_common(fast.generate(PROMPTS, num_beams=2, **sampling).tolist())


def stops_alike(fast):
    """One rank's time is up at once, or one rank's criterion stops."""
    second = dist.get_rank() == 1

    class OnTheSecond(hf.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return torch.full((len(input_ids),), second)

    stops = {"length": {"max_time": 1e-9 if second else 1e9}, "stop": {"stopping_criteria": [OnTheSecond()]}}
    for reason, settings in stops.items():
        assert fast.generate(PROMPTS, max_new_tokens=5, **settings).shape[1] == PROMPTS.shape[1] + 1
        request = fast.engine.submit(BATCH[1], max_new_tokens=5, **settings)
        assert len(list(request.stream())) == 1 and request.finish_reason == reason


def takes_the_smaller_cache(fast):
    free = SimpleNamespace(available=10**6 if dist.get_rank() else 10**9)
    with mock.patch("psutil.virtual_memory", lambda: free):
        stats = oracle.exact(fast, backend="cpu").engine.stats
    assert stats.total_pages == 10**6 // 2 // 2 // (64 * stats.cache_bytes_per_token)


def follows_a_write_on_one_rank(fast, whole):
    """Through `.data`, which only the checksum sees. The prompts' pages are in both ranks' caches."""
    assert_generates_as(fast, whole)
    assert fast.engine.stats.prefix_hit_tokens
    whole.model.layers[0].mlp.down_proj.weight.data[:, 48:] *= -2
    if dist.get_rank() == 1:
        fast.model.layers[0].mlp.down_proj.weight._local_tensor.data *= -2
    assert_generates_as(fast, whole)


def names_what_differs(fast, whole):
    rank = dist.get_rank()
    for beams in 1, 2:
        for prompts, length in (PROMPTS.roll(rank, 1), 2), (PROMPTS, 2 + rank):
            with pytest.raises(mixpass.MixpassError, match="out of step: they differ in the arguments of generate"):
                fast.generate(prompts, max_new_tokens=length, num_beams=beams)
    with pytest.raises(mixpass.MixpassError, match="they differ in their new requests"):
        fast.engine.submit(BATCH[1], max_new_tokens=1 + rank)
    assert not fast.engine.busy
    requests = [fast.engine.submit(prompt, max_new_tokens=9) for prompt in BATCH]
    fast.engine.step()
    if rank:
        requests[0].cancel()
    with pytest.raises(mixpass.MixpassError, match="they differ in the requests of a step"):
        fast.engine.step()
    for request in requests:
        request.cancel()
    out = fast.generate(PROMPTS, max_new_tokens=1, return_dict_in_generate=True)
    with pytest.raises(mixpass.MixpassError, match=r"rank 0 is at the first read of a returned cache.* rank 1 is at"):
        fast.generate(PROMPTS, max_new_tokens=1) if rank else list(out.values())[-1].get_seq_length()
    with pytest.raises(mixpass.MixpassError, match="differ in the options of compile"):
        oracle.exact(fast, page_size=4 << rank)
    assert_generates_as(fast, whole)


def refuses_on_every_rank(fast):
    tolerance, message = ({4: -1}, "on a probe") if dist.get_rank() else ({}, "(?s)on rank 1: .* on a probe")
    with mock.patch.dict(probe.TOLERANCE, tolerance), pytest.raises(mixpass.UnsupportedModelError, match=message):
        oracle.exact(fast, backend="cpu")


def fails_on_every_rank(fast, whole):
    """A caller who catches the error must not find the other rank still waiting in a collective."""

    def on_the_second(owner, name, error):
        return mock.patch.object(owner, name, side_effect=error) if dist.get_rank() else nullcontext()

    with on_the_second(runner, "lower", OSError("no compiler")), pytest.raises(Exception, match="no compiler"):
        oracle.exact(fast)
    fast.engine.release_cache()
    with on_the_second(CacheLayout, "allocate", RuntimeError), pytest.raises(mixpass.ConfigError, match="no memory"):
        fast.generate(PROMPTS, max_new_tokens=1)
    assert_generates_as(fast, whole)


def ends_the_request_at_fault(fast, whole):
    def run(batch, real=fast.engine.runner.run):
        return real(batch) if all(chunk.prompt_length != 3 for chunk in batch.chunks) else 1 / 0

    with mock.patch.object(fast.engine.runner, "run", run):
        faulty = fast.engine.submit([1, 2, 3], max_new_tokens=2)
        assert_generates_as(fast, whole)
    assert isinstance(faulty.error, ZeroDivisionError)


def rounds_its_cache_as_one_process(fast, whole):
    ours, theirs = (
        oracle.staggered(oracle.exact(each, kv_cache_dtype="fp8", backend="cpu").engine, BATCH, 4)
        for each in (fast, whole)
    )
    oracle.assert_same(ours, theirs)


def sparse_attention_in_fp8():
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # with no GPU it would dequantise
        model = load("fp8", tp_plan="auto", ep_size=2)
    weights = model.model.layers[0].self_attn.o_proj.weight, model.model.layers[0].mlp.experts.down_proj
    assert all(each.itemsize == 1 and each.to_local().numel() * 2 == each.numel() for each in weights)
    fast = oracle.exact(model, batch_max_tokens=7)
    assert skips_the_other_ranks_experts(fast)
    assert_generates_as(fast, load("sparse"))


def packed_weights():
    """Shards of 48 columns cut the groups of 32, and every shard cuts a block of 28 by 20."""
    for name, weights in ("moe", "int4"), ("ragged", None):
        sharding = DistributedConfig(tp_plan="auto", ep_size=2)
        fast = mixpass.load(FOLDER / name, weights, distributed_config=sharding, **EXACT | {"backend": "cpu"})
        (dense, sparse, _), whole = fast.model.layers, load_model(FOLDER / name, weights)
        for each in (
            dense.mlp.up_proj.weight_packed,
            dense.mlp.down_proj.weight_packed,
            sparse.mlp.experts.down_proj_packed,
        ):
            assert each.to_local().numel() * 2 == each.numel()
        assert skips_the_other_ranks_experts(fast)
        assert_generates_as(fast, whole)
        fast.save_pretrained(FOLDER / f"{name}-saved")
        torch.testing.assert_close(
            load_model(FOLDER / f"{name}-saved").state_dict(), whole.state_dict(), atol=0, rtol=0
        )


def main():
    with mock.patch.object(sys, "exit") as leave:
        own = example("data_parallel", FOLDER / "prompts.jsonl", "--model", FOLDER / "moe")
    assert on_both(len(own["requests"])) == [2, 1]  # the second rank also had the bad prompt
    assert on_both("prompts.jsonl, line 7: " in str(leave.call_args)) == [True, False]
    whole = own["engine"].runner.model
    with mock.patch.object(capture, "copy_layer", wraps=capture.copy_layer) as copy:
        fast = example("tensor_parallel", "--model", FOLDER / "moe", *QUESTIONS)["model"]
    assert copy.call_count == 1  # the second layer of experts is not traced
    assert fast.model.layers[1].mlp.experts.down_proj.to_local().shape[0] == 2  # of 4
    equals_the_whole_model(fast, whole)
    rounds_its_cache_as_one_process(fast, whole)
    samples_alike(fast, whole)
    stops_alike(fast)
    takes_the_smaller_cache(fast)
    follows_a_write_on_one_rank(fast, whole)
    names_what_differs(fast, whole)
    refuses_on_every_rank(fast)
    fails_on_every_rank(fast, whole)
    ends_the_request_at_fault(fast, whole)
    sparse_attention_in_fp8()
    packed_weights()
    flags = "--port 0 --log-level error --compiler eager --kv-cache-dtype auto --prompt-lookup-num-tokens 2"
    cli.main(["serve", str(FOLDER / "moe"), *flags.split()])


main()
