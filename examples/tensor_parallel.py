"""One model, sharded over processes by transformers' own plans. Each runs this same program.

    torchrun --nproc-per-node 3 examples/tensor_parallel.py "Who wrote Hamlet?"

The number of processes must divide the model's attention heads (the default model has 9), and its experts.
"""

import argparse
import os

import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import mixpass
from mixpass.hf.demo_model import demo_model_folder

parser = argparse.ArgumentParser()
parser.add_argument("questions", nargs="+")
parser.add_argument("--model", help="default: a small trained one")
parser.add_argument("--max-new-tokens", type=int, default=32)
arguments = parser.parse_args()
if "WORLD_SIZE" not in os.environ:
    parser.error("start this with torchrun")

folder = arguments.model or demo_model_folder()
ranks = int(os.environ["WORLD_SIZE"])
has_experts = bool(AutoConfig.from_pretrained(folder).base_model_ep_plan)
sharding = DistributedConfig(tp_plan="auto", ep_size=ranks if has_experts else 1)
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
model = mixpass.compile(AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding))

chats = [[{"role": "user", "content": question}] for question in arguments.questions]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
output = model.generate(**inputs.to(model.device), max_new_tokens=arguments.max_new_tokens)

answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
if dist.get_rank() == 0:  # every rank has the same answers
    for question, answer in zip(arguments.questions, answers, strict=True):
        print(f"{question}\n  {answer}")
