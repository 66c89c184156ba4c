"""Which sharded models are accepted. Tracing sends nothing, so one process can pose as a rank of four."""

import re

import pytest
import torch.distributed as dist
import transformers as hf
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed import DistributedConfig

import mixpass
from tests import oracle

pytest.importorskip("accelerate")
pytestmark = pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="this transformers has no ep_size")


def small():
    return oracle.one_layer(first_k_dense_replace=0, num_attention_heads=8, num_key_value_heads=8)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small().save_pretrained(folder)
    dist.init_process_group("fake", rank=2, world_size=4, store=FakeStore())
    yield lambda **plan: hf.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**plan))
    dist.destroy_process_group()


def test_more_ranks_than_the_shortest_step_has_tokens(load):
    report = mixpass.explain(load(tp_size=4, ep_size=4))
    assert report.supported and "2 heads" in str(report), report


def test_dealing_tokens_out_is_refused(load):
    report = mixpass.explain(load(tp_size=4, ep_size=4, ep_implementation="all_to_all"))
    assert re.match(r"model\.layers\.0\.mlp\.experts: refused: .*all_to_all", str(report))


def test_ranks_with_other_requests_are_refused(load):
    with pytest.raises(mixpass.UnsupportedModelError, match="FSDP"):
        mixpass.compile(load(fsdp_size=4))
    with pytest.raises(mixpass.UnsupportedModelError, match="pp_size"):
        mixpass.compile(load(pp_size=4))
    model = small()
    model.model.norm.register_forward_hook(lambda _, __, out: dist.all_reduce(out))
    assert "model.norm: refused: its all_reduce reaches ranks that hold no shard" in str(mixpass.explain(model))
