"""Modules that cannot be traced run in Python if they pass the trial, and are refused if they do not."""

import pytest
import torch

import mixpass
from mixpass.compiler.trace.capture import CaptureError, capture
from mixpass.compiler.trace.trial import CROWD, TrialFailed
from mixpass.compiler.trace.untraced import UntracedCall, leave_untraced
from mixpass.hf.model import isolated
from mixpass.hf.module_state import ModuleState
from mixpass.hf.placement import placement_of
from mixpass.patterns.graph import Scope
from mixpass.runtime.execution.untraced import Held
from tests import oracle, release_model
from tests import user_blocks as blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*runs untraced", "ignore:.*attention mask API")
MLP = "model.layers.0.mlp"


def tried(model, path=MLP):
    return leave_untraced(model, {}, Scope(path), "")


def assert_served_right(model, engine):
    """Through chunked steps in which prefills meet decodes."""
    requests = []
    for prompt in oracle.prompts(17, 5, 9):
        requests.append(engine.submit(prompt, max_new_tokens=4, do_sample=False, output_logits=True))
        engine.step()
        engine.step()
    engine.run_until(lambda: not engine.busy)
    for request in requests:
        assert len(request.logits) == 4
        oracle.assert_right(model, request)


@pytest.mark.parametrize(
    ("kind", "dtype"), [(blocks.ByMask, torch.float16), (blocks.BySort, torch.bfloat16), (blocks.NotesItsLoss, None)]
)
def test_loops_over_experts_pass_and_leave_the_model_as_it_was(kind, dtype):
    model = blocks.build(kind).to(dtype).train()
    state, seed = ModuleState(model), torch.get_rng_state()
    assert list(tried(model)) == [MLP]
    assert not state.changed() and model.model.layers[0].mlp.training and torch.equal(seed, torch.get_rng_state())


def test_the_module_around_one_that_fails_is_tried():
    assert list(tried(blocks.build(blocks.SortsInItsRouter), f"{MLP}.router")) == [MLP]


def test_a_module_whose_notes_reach_the_logits_is_not_left_untraced():
    by_token = blocks.build(lambda: blocks.ReadsNotes(lambda _, side: side.get("gate", 0)))
    assert list(tried(by_token, f"{MLP}.moe")) == [MLP]
    with pytest.raises(TrialFailed, match="the logits depend on what it leaves on itself"):
        tried(blocks.build(lambda: blocks.ReadsNotes(lambda moe, _: moe.busiest)), f"{MLP}.moe")


FAILURES = [
    (blocks.CapacityFactor, "among 4,096 equal tokens", None),
    (blocks.FixedCapacity, "among 6,001 equal tokens", None),
    (blocks.ExpertChoice, "with other tokens, and not alone", None),
    (blocks.WarmsUp, "keeps state between calls, in `calls`", "self.calls += 1"),
    (blocks.Logs, "keeps state between calls, in `notes`", "log.append"),
    (blocks.CountsItsLoad, "changes a tensor that outlives", "self.load +="),
    (blocks.MovesItsBias, "changes a tensor that outlives", "bias.data +="),
    (blocks.CalibratesOnce, "earlier calls have left, in `scale`", "self.scale ="),
    (blocks.ShiftsByZero, "pad brings one token's values to another", "F.pad"),
    (blocks.Convolves, "brings one token's values to another", "self.conv"),
    (blocks.BatchMean, "brings one token's values to another", "x.mean(1"),
    (blocks.RescalesOutliers, "other tokens are multiplied", None),
    (blocks.ByPlace, "a token's result changes", None),
    (blocks.AtOneLength, "among 300 tokens", None),
    (blocks.AtAFewTokens, "among 9 tokens", None),
    (blocks.MixesAtAWidth, "among 64 tokens", None),
    (blocks.CapacityOfOneExpert, "among 256 equal tokens", None),
    (blocks.ReusesASimilarToken, "other tokens are multiplied", None),
    (blocks.Noisy, "draws random numbers", "randn_like"),
]


@pytest.mark.parametrize(("kind", "reason", "code"), FAILURES, ids=[each[0].__name__ for each in FAILURES])
def test_what_lets_tokens_meet_fails_and_leaves_the_model_as_it_was(kind, reason, code):
    model = blocks.build(kind)
    state, weights = ModuleState(model), [weight.clone() for weight in model.parameters()]
    with pytest.raises(TrialFailed, match=reason) as caught:
        tried(model)
    assert code is None or code in caught.value.line.line
    assert not state.changed() and all(map(torch.equal, weights, model.parameters()))


def test_a_step_never_gives_more_tokens_than_were_tried():
    model, held, sizes = blocks.build(blocks.MoE), Held(), []
    call, held.module = UntracedCall(tried(model)[MLP].signature, "mlp"), isolated(model.get_submodule(MLP))
    held.module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[1]))
    x = torch.randn(1, CROWD + 3, blocks.HIDDEN)
    torch.testing.assert_close(call(held, {}, x)[0], model.get_submodule(MLP)(x))
    assert sizes == [CROWD, 3]


def test_a_block_with_losses_and_a_loop_over_tokens():
    model = blocks.build(blocks.Unpacks)
    model.model.layers[0].mlp = torch.nn.Sequential(*map(blocks.make, [blocks.Unpacks, blocks.ByToken]))
    with pytest.warns(UserWarning, match=r"(?s)runs untraced.*where gives a result.*user_blocks.py.*To fuse"):
        engine = oracle.exact(model, batch_max_tokens=7).engine
    assert_served_right(model, engine)


def test_untraced_modules_follow_the_model():
    model = blocks.build(blocks.ByPlaceTimesZero, layers=2)
    engine, last = oracle.exact(model, batch_max_tokens=7).engine, model.model.layers[1]
    last.mlp = blocks.make(blocks.ByPlaceTimesZero, seed=5)
    assert_served_right(model, engine)
    with torch.no_grad():
        last.mlp.gate.weight.neg_()
        assert_served_right(model, engine)
        last.mlp.share.fill_(0.1)
    with pytest.raises(mixpass.UnsupportedModelError, match=r"layers.1.mlp: .*under its new weights a token's result"):
        assert_served_right(model, engine)


def test_a_loss_of_the_batch_that_reaches_the_logits():
    refused = str(mixpass.explain(blocks.build(blocks.UsesItsLoss)))
    assert "returns a value for all of its tokens together" in refused and 'return out + losses["loss"]' in refused


def test_state_in_a_traced_module():
    with pytest.raises(mixpass.UnsupportedModelError, match=r"(?s)mlp: on a probe.*change `mean`.*self.mean = 0.9999"):
        oracle.exact(blocks.build(blocks.RunningMean))


def test_explain_on_the_manuals_experts_and_on_a_block_that_is_not_proved():
    report = str(mixpass.explain(blocks.build(lambda: torch.nn.Sequential(blocks.Stacked(), blocks.ByRowNumber()))))
    assert f"{MLP}.0: fused: MoE, top 2 of 4" in report and f"{MLP}.1: untraced: indexing" in report


@pytest.mark.parametrize(("kind", "reason"), [(blocks.ByIndex, "loops over its tokens"), (blocks.ByLen, "as len")])
def test_a_trace_stops_where_python_counts_the_tokens(kind, reason):
    with pytest.raises(CaptureError, match=reason) as caught:
        capture(model := blocks.build(kind), placement_of(model), {})
    assert caught.value.scope == MLP and caught.value.scope.line.name != "forward"


def test_attention_cannot_run_untraced():
    with pytest.raises(TrialFailed, match="it holds attention"):
        tried(oracle.one_layer(), "model.layers.0.self_attn")


def test_a_model_written_as_the_releases_are():
    model = release_model.build(release_model.Doubling)
    model(torch.tensor(oracle.prompts(11)))  # Its tables now end at a length that the trace must not depend on.
    assert_served_right(model, oracle.exact(model, batch_max_tokens=7).engine)


class FixedTables(torch.nn.Module):
    def __init__(self, rotary, rows):
        super().__init__()
        self.cos, self.sin = (torch.nn.Buffer(each[0]) for each in rotary(torch.zeros(1), torch.arange(rows)[None]))

    def forward(self, x, position_ids):
        return self.cos[: x.shape[1]][position_ids], self.sin[: x.shape[1]][position_ids]


def test_a_table_as_long_as_a_short_context():
    model = oracle.one_layer(max_position_embeddings=64)
    model.model.rotary_emb = FixedTables(model.model.rotary_emb, 64).eval()
    assert_served_right(model, oracle.exact(model, batch_max_tokens=7).engine)


def test_a_table_whose_rows_change_as_it_grows():
    model = release_model.build(release_model.Stretching, depth=1)
    assert "rotary_emb: refused: it takes another branch" in str(mixpass.explain(model))


def test_a_config_without_a_count_of_layers(monkeypatch):
    model = release_model.build(depth=0)
    monkeypatch.setattr(release_model.Config, "attribute_map", {})
    with pytest.raises(mixpass.UnsupportedModelError, match=r"(?s)no num_hidden_layers.*class Config.*attribute_map"):
        mixpass.compile(model)
