import json
import logging

import pytest
import transformers

from mixpass.cli import loading, main
from mixpass.cli.arguments import compile_options, parse
from tests import zoo
from tests.cli.support import QUICK, expected_text


def test_generate_continues_a_raw_prompt(folder, capsys):
    assert (
        main(["generate", folder, "héllo", "--raw", "--max-new-tokens", "6", "--kv_cache_dtype", "auto", *QUICK]) == 0
    )
    assert capsys.readouterr().out == expected_text("héllo") + "\n"


def test_a_bad_prompt_in_a_file_costs_the_others_nothing(folder, tmp_path, capsys):
    records = [{"prompt": "one", "id": 7}, {"prompt": "x" * 200}, {"messages": [{"role": "user", "content": "two"}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ["--max-new-tokens", "6", "--kv-cache-dtype", "auto", "--max-cache-tokens", "128", *QUICK]
    assert main(["generate", folder, "--file", str(path), *options]) == 1
    captured = capsys.readouterr()
    results = sorted(map(json.loads, captured.out.splitlines()), key=lambda result: result["index"])
    assert [result["input"] for result in results] == records
    assert [result.get("text") for result in results] == [expected_text("<one>"), None, expected_text("<two>")]
    assert "prompts.jsonl, line 2" in captured.err and "length is 128 tokens" in results[1]["error"]


@pytest.mark.parametrize("words", ["M a b --raw", "M --raw a b", "M a --raw b", "--raw M --seed 1 -- a b"])
def test_prompts_may_follow_options(words, capsys):
    arguments = parse(["generate", *words.split()])
    assert (arguments.model, arguments.prompts, arguments.raw) == ("M", ["a", "b"], True)
    with pytest.raises(SystemExit):
        parse(["generate", "--typo", *words.split()])
    assert "--typo" in capsys.readouterr().err


def test_explain(folder, tmp_path, capsys):
    assert main(["explain", folder]) == 0
    assert "model.layers.0.self_attn: rewritten" in capsys.readouterr().out
    config = transformers.LlamaConfig(**zoo.BASE | {"num_hidden_layers": 1, "intermediate_size": 32}, is_causal=False)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path)]) == 1
    assert "model.layers.0.self_attn: refused" in capsys.readouterr().out


@pytest.mark.parametrize(("cache", "status"), [("auto", 0), ("fp8", 1)])
def test_check_exits_by_the_threshold(folder, capsys, cache, status):
    assert main(["check", folder, "--tokens", "40", "--max-kl", "1e-6", "--kv-cache-dtype", cache, *QUICK]) == status
    out, err = capsys.readouterr()
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()}
    assert (rows["prefill"] == rows["decode"] == rows["unmodified"]) is (cache == "auto")
    assert "decode path: 40/40" in err and "\r" not in err


def test_check_shows_what_the_weights_cost(folder, capsys):
    costs = {}
    for weights in "int8", "int4":
        flags = ["--tokens", "40", "--weights", weights, "--kv-cache-dtype", "auto", "--max-kl", "0.002"]
        assert main(["check", folder, *flags, *QUICK]) == (weights == "int4")
        rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
        assert rows[weights] == rows["prefill"] == rows["decode"] != rows["unmodified"]
        costs[weights] = float(rows[weights][0])
    assert costs["int4"] > 10 * costs["int8"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "{}"], "give a PROMPT"),
        (["generate", "{}", "hi", "--resume"], "--resume needs --output"),
        (["generate", "{}", "hi", "--max-cache-tokens", "3"], "less than one page"),
        (["generate", "{}", "--file", "{}/none.txt"], "none.txt"),
        (["generate", "{}", "hi", "--top-k", "-1"], "--top-k cannot be -1"),
        (["generate", "{}", "hi", "--encoding", "cp1252"], "--file, which is not given"),
        (["explain", "{}"], "cannot load"),
    ],
)
def test_errors_are_one_message(tmp_path, capsys, arguments, message):
    assert main([argument.format(tmp_path) for argument in arguments]) == 2
    assert message in capsys.readouterr().err


def test_only_the_server_paces_its_steps_by_default():
    def seconds(*words):
        return compile_options(parse([*words, "M"])).get("max_step_seconds")

    assert (seconds("serve"), seconds("generate"), seconds("chat", "--max-step-seconds", "0.5")) == (1, None, 0.5)
    assert seconds("serve", "--max-step-seconds", "none") is None


def test_cuda_graphs_can_be_compared_on_auto():
    assert parse(["bench", "M", "--compare", "cuda_graphs=auto,off"]).compare == [
        ("cuda_graphs", {"auto": "auto", "off": False})
    ]


def test_the_flags_for_experts_reach_the_loader(monkeypatch):
    def keywords(*flags):
        given = loading.load_model(parse(["explain", "M", *flags]))
        return given.get("offload_experts"), given.get("max_expert_memory")

    monkeypatch.setattr(loading.pretrained, "load_model", lambda *_, **given: given)
    assert keywords() == (None, None) and keywords("--offload-experts", "off") == (False, None)
    assert keywords("--offload-experts", "disk", "--max-expert-memory", "12GB") == ("disk", "12GB")


def test_torchs_notice_about_cuda_is_dropped_and_no_other(caplog):
    main(["generate", "M", "hi", "--resume"])
    (logger := logging.getLogger("torch.utils.cpp_extension")).addHandler(caplog.handler)
    for message in "No CUDA runtime is found, using CUDA_HOME='%s'", "%s is too old":
        logger.warning(message, "it")
    logger.removeHandler(caplog.handler)
    assert set(caplog.messages) == {"it is too old"}
