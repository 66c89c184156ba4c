"""Stores what a user would, with the mixpass on PYTHONPATH: python tests/stored/write.py FOLDER

Each folder beside this file was written by the commit that it is named after. Add one for each release.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mixpass
from mixpass.cli import main

OPTIONS = {"kv_cache_dtype": "auto", "backend": "reference", "compiler": "eager", "page_size": 4}
FLAGS = ["--compiler", "eager", "--backend", "reference", "--kv-cache-dtype", "auto"]


def tiny_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
    latent = {"q_lora_rank": None, "kv_lora_rank": 16, "v_head_dim": 16}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    routing = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    return hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(eos_token_id=None, **sizes | heads | latent | experts | routing)
    )


def byte_tokenizer():
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core)


def store(name, fast):
    out = fast.generate(torch.tensor([[5, 9, 2]]), max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    torch.save({"model": fast, "ids": out.sequences, "logits": torch.cat(out.logits)}, f"{name}.pt")


def write_lines(name, *records):
    Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    model = tiny_model().eval()
    store("plain", mixpass.compile(model, **OPTIONS))
    for each in model, byte_tokenizer():
        each.save_pretrained("source")
    write_lines("prompts.jsonl", {"prompt": "one", "id": 7}, {"prompt": "two"})
    generate = ["generate", "source", "--raw", "--file", "prompts.jsonl", "--max-new-tokens", "3", *FLAGS]
    if hasattr(mixpass, "load"):
        store("packed", packed := mixpass.load("source", weights="int4", **OPTIONS))
        for each in packed, byte_tokenizer():
            each.save_pretrained("packed")
        store("reloaded", mixpass.load("packed", **OPTIONS))
        main([*generate, "--output", "results.jsonl"])
    else:
        with open("results.jsonl", "w") as results, contextlib.redirect_stdout(results):
            main(generate)
    write_lines("trace.jsonl", *({"time": 0.01 * at, "prompt_tokens": 5 + at, "new_tokens": 2} for at in range(2)))
    main(["bench", "source", "--trace", "trace.jsonl", "--json", "bench.json", *FLAGS])
    shutil.rmtree("source")
