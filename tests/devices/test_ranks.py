"""Two gloo processes. They are started once, and each runs all of `on_each_rank.py`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers.distributed import DistributedConfig

from tests import oracle
from tests.cli.test_cli import byte_tokenizer
from tests.hf import released, test_checkpoints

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
        codes[name], codes[f"{name}_scale_inv"] = test_checkpoints.quantize_(weights[name])
    save_file(weights, plain / "model.safetensors"), save_file(codes, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    kept = ["lm_head", "model.layers.0.self_attn.indexer"]
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": BLOCK, "modules_to_not_convert": kept}
    (quantized / "config.json").write_text(json.dumps(config))


@pytest.mark.skipif(not hasattr(DistributedConfig, "ep_size"), reason="this transformers has no ep_size")
def test_two_ranks(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    models = {
        "moe": oracle.one_layer(num_hidden_layers=3, attention_bias=True),
        "sparse": oracle.one_layer("deepseek_v32", mlp_layer_types=["sparse"]),
    }
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "!"
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    monkeypatch.setattr(test_checkpoints, "BLOCK", BLOCK)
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
        codes = [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join((tmp_path / f"{rank}.err").read_text() for rank in "01")

    def answer(question):
        return tokenizer.decode(
            oracle.greedy(models["moe"], tokenizer(f"<{question}>").input_ids, 5)[0], skip_special_tokens=True
        )

    results = [{"index": i, "input": {"prompt": each}, "text": answer(each)} for i, each in enumerate(QUESTIONS)]
    tensor_parallel = "".join(f"{question}\n  {answer(question)}\n" for question in QUESTIONS)
    *answers, failed, rest = (tmp_path / "0.out").read_bytes().decode().split("\n", 4)
    assert list(map(json.loads, answers)) == results and rest == tensor_parallel
    assert json.loads(failed).keys() == {"index", "input", "error"}
    assert not (tmp_path / "1.out").read_bytes()
