import torch

from tests import oracle, zoo


def hybrid():
    return zoo.build("kimi_linear", mlp_layer_types=["dense"] * 2)


def test_recurrent_layers_see_no_dropout_in_train_mode():
    model = hybrid()
    attention = model.model.layers[0].self_attn
    attention.o_proj = torch.nn.Sequential(torch.nn.Dropout(0.5), attention.o_proj).eval()
    batch = oracle.prompts(12)
    expected = [oracle.greedy(model, batch[0], 3)]
    fast = oracle.exact(model.train())
    oracle.assert_same(oracle.staggered(fast.engine, batch, 3), expected)
    oracle.assert_same([oracle.greedy(fast, batch[0], 3)], expected)
    assert all(module.training for module in model.modules())


def test_a_finished_request_keeps_no_other_request_s_state_alive():
    engine = oracle.exact(hybrid()).engine
    for number, prompt in enumerate(oracle.prompts(4, 4, 4)):
        engine.submit(prompt, max_new_tokens=2 + number, do_sample=False)
    while engine.busy:
        engine.step()
    layers = engine.runner.memory.states.values()
    states = [state for layer in layers for state in (*layer.conv_states.values(), *layer.recurrent_states.values())]
    assert states and all(state.untyped_storage().nbytes() == state.nbytes for state in states)
