"""Two gloo processes. They are started once, and each runs all of `on_each_rank.py`, which ends as a server."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers.distributed import DistributedConfig

from tests import oracle
from tests.cli.support import byte_tokenizer
from tests.hf import released, support

ROOT = Path(__file__).parents[2]
BLOCK = (8, 8)  # it divides every shard
QUESTIONS = ["One?", "And a second, longer one?", "Três"]
NOT_TEXT = "\ud800"  # JSON can hold it, and a tokenizer rejects it


def save_in_fp8(plain, quantized):
    """Rounds the checkpoint in `plain` to the same values."""
    shutil.copytree(plain, quantized)
    weights = {name: weight.clone() for name, weight in load_file(plain / "model.safetensors").items()}
    codes = dict(weights)
    for name in [name for name in weights if "_proj" in name and "indexer" not in name]:
        codes[name], codes[f"{name}_scale_inv"] = support.quantize_(weights[name])
    save_file(weights, plain / "model.safetensors"), save_file(codes, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    kept = ["lm_head", "model.layers.0.self_attn.indexer"]
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": BLOCK, "modules_to_not_convert": kept}
    (quantized / "config.json").write_text(json.dumps(config))


def serves_as_one_process_until_a_rank_dies(client, model, processes):
    import openai

    tokenizer = byte_tokenizer()

    def complete(prompt="ab", new=6, **fields):
        fields = {"temperature": 0, "extra_body": {"ignore_eos": True}} | fields
        return client.completions.create(model=client.models.list().data[0].id, prompt=prompt, max_tokens=new, **fields)

    def greedy(prompt):
        return tokenizer.decode(oracle.greedy(model, tokenizer(prompt).input_ids, 6)[0])

    with ThreadPoolExecutor(8) as pool, complete(new=480, stream=True) as doomed:
        with complete(new=480, stream=True) as abandoned:
            next(abandoned)
        drawn = pool.submit(complete, temperature=1, n=2)
        stopped = pool.submit(complete, logit_bias={tokenizer("x").input_ids[0]: 100}, stop="xx")
        assert [reply.choices[0].text for reply in pool.map(complete, QUESTIONS)] == list(map(greedy, QUESTIONS))
        assert drawn.result().usage.completion_tokens == 12 and stopped.result().choices[0].finish_reason == "stop"
        unstreamed = pool.submit(complete, new=480)
        assert complete().choices[0].text == greedy("ab")
        processes[1].kill()
        with pytest.raises(openai.APIError, match="a rank died"):
            list(doomed)
        with pytest.raises(openai.InternalServerError, match="a rank died"):
            unstreamed.result()
    assert processes[0].wait(60) == 1


@pytest.mark.filterwarnings("ignore:deprecated$")
@pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="this transformers has no ep_size")
def test_two_ranks(tmp_path, monkeypatch):
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    models = {
        "moe": oracle.one_layer(num_hidden_layers=3, attention_bias=True),
        "sparse": oracle.one_layer("deepseek_v32", mlp_layer_types=["sparse"]),
    }
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "!"
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    monkeypatch.setattr(support, "BLOCK", BLOCK)
    save_in_fp8(tmp_path / "sparse", tmp_path / "fp8")
    released.release(models["moe"], tmp_path / "ragged", *released.RELEASES["fp8"][1:])
    lines = map(json.dumps, [*QUESTIONS, NOT_TEXT])
    (tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    world |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "tests.devices.on_each_rank", str(tmp_path), *QUESTIONS]
    processes = []
    try:
        for rank in "01":
            with open(tmp_path / f"{rank}.out", "w") as out, open(tmp_path / f"{rank}.err", "w") as err:
                environment = os.environ | world | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=out, stderr=err))
        deadline = time.monotonic() + 900
        while not (url := re.search(rb"Serving .* at (.*)\n", (tmp_path / "0.out").read_bytes())):
            running = time.monotonic() < deadline and all(process.poll() is None for process in processes)
            assert running, "\n".join((tmp_path / f"{rank}.err").read_text() for rank in "01")
            time.sleep(0.2)
        with openai.OpenAI(base_url=url[1].decode(), api_key="none", max_retries=0, timeout=60) as client:
            serves_as_one_process_until_a_rank_dies(client, models["moe"], processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()

    def answer(question):
        return tokenizer.decode(
            oracle.greedy(models["moe"], tokenizer(f"<{question}>").input_ids, 5)[0], skip_special_tokens=True
        )

    results = [{"index": i, "input": {"prompt": each}, "text": answer(each)} for i, each in enumerate(QUESTIONS)]
    tensor_parallel = "".join(f"{question}\n  {answer(question)}\n" for question in QUESTIONS)
    *answers, failed, rest = url.string[: url.start()].decode().split("\n", 4)
    assert list(map(json.loads, answers)) == results and rest == tensor_parallel
    assert json.loads(failed).keys() == {"index", "input", "error"}
    assert not (tmp_path / "1.out").read_bytes()
