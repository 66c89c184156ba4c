"""What trainers ask of the server: token ids, processed log-probabilities and routed experts."""

import base64
import io
import json

import numpy as np
import pytest
import torch

from tests import oracle
from tests.serving import support
from tests.serving.support import expected, ids_of, model, serving

ROUTES = {
    "completions": {"prompt": "<user>Q<assistant>"},
    "chat/completions": {"messages": [{"role": "user", "content": "Q"}]},
}
PROMPT = ROUTES["completions"]["prompt"]
both_ways = pytest.mark.parametrize("stream", [False, True])


def chunks(served, route, stream, **fields):
    text = served.http.post(f"/v1/{route}", json=ROUTES[route] | {"stream": stream, "temperature": 0} | fields).text
    return (
        [json.loads(each[6:]) for each in text.split("\n\n") if each.startswith("data: {")]
        if stream
        else [json.loads(text)]
    )


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_token_ids(served, route, stream):
    first, *later = replies = chunks(served, route, stream, max_tokens=6, return_token_ids=True)
    assert first["choices"][0]["prompt_token_ids"] == ids_of(PROMPT) and "prompt_token_ids" not in json.dumps(later)
    assert first.get("prompt_token_ids") == (None if route == "completions" else ids_of(PROMPT))
    assert [token for each in replies for token in each["choices"][0]["token_ids"]] == expected(PROMPT, 6)


@pytest.mark.parametrize("mode", ["processed", "processed_logprobs"])
def test_processed_logprobs_are_those_that_were_sampled_from(served, mode):
    asked = {"temperature": 0.5, "top_k": 3, "logprobs": 4, "max_tokens": 1, "logprobs_mode": mode}
    (top,) = chunks(served, "completions", False, **asked)[0]["choices"][0]["logprobs"]["top_logprobs"]
    with torch.no_grad():
        truth = (model()(torch.tensor([ids_of(PROMPT)])).logits[0, -1].topk(3).values / 0.5).log_softmax(-1)
    assert list(top.values())[:3] == pytest.approx(truth.tolist(), abs=1e-4) and set(list(top.values())[3:]) <= {-9999}


def test_tokens_that_print_alike_are_all_reported(served):
    """Ids 257 to 259 pad the vocabulary, and print as nothing."""
    asked = {"logit_bias": {257: 90, 258: 100, 259: 95}, "logprobs": 4, "max_tokens": 1, "logprobs_mode": "processed"}
    scored = chunks(served, "completions", False, **asked)[0]["choices"][0]["logprobs"]
    (top,) = scored["top_logprobs"]
    assert len(top) == 4 and list(top)[:3] == ["", "token_id:259", "token_id:257"]
    assert top[scored["tokens"][0]] == scored["token_logprobs"][0]


def test_routed_experts_are_the_models(monkeypatch):
    moe = oracle.one_layer(vocab_size=260, first_k_dense_replace=0)
    monkeypatch.setattr(support, "model", lambda: moe)
    tokens, routed = expected(PROMPT, 8, sequence_bias={(token,): 50.0 for token in ids_of("abcdefgh")}), []
    with moe.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: routed.append(given[1])):
        moe(torch.tensor([ids_of(PROMPT) + tokens]))
    asked = {"max_tokens": 8, "logit_bias": dict.fromkeys(ids_of("abcdefgh"), 50), "return_routed_experts": True}
    with serving() as served:
        for route, stream, stop in ("completions", False, []), ("chat/completions", True, support.text_of(tokens[:4])):
            (choice,) = chunks(served, route, stream, **asked, stop=stop)[-1]["choices"]
            experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            truth = routed[0][: len(PROMPT) + (3 if stop else 7), None]
            assert np.sort(experts).tolist() == truth.sort().values.tolist()
