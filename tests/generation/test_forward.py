"""`fast(...)`"""

import copy

import pytest
import torch

import mixpass
from tests import oracle

IDS = torch.tensor(oracle.prompts(20, 20, 20))
MASK = torch.tensor([[1] * 20, [0] * 7 + [1] * 13, [1] * 11 + [0] * 9])


@pytest.fixture(scope="module")
def model():
    """Its queries are scaled by position, so a shift of the positions shows."""
    return oracle.shared_model("mistral4")


@pytest.fixture(scope="module")
def fast(model):
    return oracle.exact(model, backend="cpu", kv_cache_dtype="fp8", batch_max_tokens=9)


@pytest.mark.parametrize(
    "extra",
    [{}, {"logits_to_keep": 10}, {"position_ids": (MASK.cumsum(1) - 1).clamp(min=0) + 25}],
    ids=["plain", "kept", "positions"],
)
@torch.no_grad()
def test_padded_logits_are_the_models_and_never_quantised(model, fast, extra):
    expected = model(IDS, attention_mask=MASK, **extra)
    with torch.profiler.profile() as profile:
        actual = fast(IDS, attention_mask=MASK, **extra)
    assert "mixpass::split_attention" in {event.name for event in profile.events()}
    kept = MASK[:, -expected.logits.shape[1] :].bool()
    assert type(actual) is type(expected) and not actual.logits[~kept].any()
    torch.testing.assert_close(actual.logits[kept], expected.logits[kept], atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_cache_of_a_plain_call_continues_it(model, fast):
    cache = copy.deepcopy(fast(IDS[:, :-1]).past_key_values)
    torch.testing.assert_close(
        fast(IDS[:, -1:], past_key_values=cache).logits, model(IDS).logits[:, -1:], atol=1e-4, rtol=0
    )
    assert len(fast(IDS, use_cache=False, return_dict=False)) == 1


def test_labels_and_gradients_get_the_models_own_forward(model, fast):
    weight = model.model.layers[0].self_attn.kv_b_proj.weight
    ours, theirs = (torch.autograd.grad(twin(IDS).logits.square().mean(), weight) for twin in (fast, model))
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad():
        assert fast(IDS, labels=IDS).loss == model(IDS, labels=IDS).loss


@pytest.mark.parametrize(
    "extra",
    [{"output_hidden_states": True}, {"is_causal": False}, {"attention_mask": (torch.arange(20) % 3).expand(3, -1)}],
)
@torch.no_grad()
def test_what_cannot_be_served_says_so(extra):
    model = oracle.one_layer()
    with pytest.warns(UserWarning, match="the model's own forward") as caught:
        assert torch.equal(oracle.exact(model)(IDS, **extra).logits, model(IDS, **extra).logits)
    assert [each.filename for each in caught if "own forward" in str(each.message)] == [__file__]


@pytest.mark.parametrize("ids", [IDS[0], IDS[:, :0], IDS.float(), IDS + 256, -IDS])
@torch.no_grad()
def test_bad_ids(fast, ids):
    with pytest.raises(mixpass.RequestError, match="input_ids"):
        fast(ids)
