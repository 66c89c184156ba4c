"""Two steps of TRL's GRPO, with the rollouts on the engine: pip install trl; python examples/grpo.py

The engine's fp8 cache makes it sample from a slightly other policy than the one that is trained. So it reports the
distribution that it drew from, and the loss weighs each token by the ratio of the two.
"""

import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import mixpass
from mixpass.hf.demo_model import demo_model_folder


def brevity(completions, **_):
    return [-float(len(completion[0]["content"])) for completion in completions]


def rollouts(prompts, trainer):
    settings = {"do_sample": True, "temperature": trainer.args.temperature, "top_k": 0, "top_p": 1.0}
    settings |= {"max_new_tokens": trainer.args.max_completion_length, "logprobs": 0, "logprobs_mode": "processed"}
    chats = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)
    requests = [model.engine.submit(ids, **settings) for ids in chats["input_ids"]]
    return {
        "prompt_ids": chats["input_ids"],
        "completion_ids": [list(request.stream()) for request in requests],
        "logprobs": [request.logprobs for request in requests],
    }


class Trainer(GRPOTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
        return super().compute_loss(model, inputs, *args, **kwargs)


folder = demo_model_folder()
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
for layer in model.model.layers:  # the demo's conversion scales these weights by 2**-24, so Adam would swamp them
    layer.self_attn.kv_a_proj_with_mqa.requires_grad_(False)
model = mixpass.compile(model)

prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Write a line about the sea."}]]})
with tempfile.TemporaryDirectory() as output:
    config = GRPOConfig(
        output,
        max_steps=2,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=8,
        temperature=0.8,
        learning_rate=1e-5,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
    )
    trainer = Trainer(model, brevity, config, prompts, processing_class=tokenizer, rollout_func=rollouts)
    trainer.train()
    trainer.save_model()
    reloaded = AutoModelForCausalLM.from_pretrained(output)
