"""Two steps of TRL's GRPO, with the rollouts on the engine: pip install trl; python examples/grpo.py"""

import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import mixpass
from mixpass.hf.demo_model import demo_model_folder


def brevity(completions, **_):
    return [-float(len(completion[0]["content"])) for completion in completions]


folder = demo_model_folder()
model = AutoModelForCausalLM.from_pretrained(folder)
for layer in model.model.layers:  # the demo's conversion scales these weights by 2**-24, so Adam would swamp them
    layer.self_attn.kv_a_proj_with_mqa.requires_grad_(False)
model = mixpass.compile(model)  # the one added line

prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Write a line about the sea."}]]})
with tempfile.TemporaryDirectory() as output:
    config = GRPOConfig(
        output,
        max_steps=2,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=8,
        learning_rate=1e-5,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    trainer = GRPOTrainer(model, brevity, config, train_dataset=prompts, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    reloaded = AutoModelForCausalLM.from_pretrained(output)
