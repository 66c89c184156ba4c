"""lm-eval scores the model by generation and by likelihood: pip install lm-eval; python examples/evaluation.py"""

from datasets import Dataset
from lm_eval import evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixpass
from mixpass.hf.demo_model import demo_model_folder

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "the United Kingdom": "London", "Italy": "Rome"}


def capitals_task(name, **settings):
    rows = Dataset.from_dict({"country": list(CAPITALS), "city": list(CAPITALS.values())})
    config = {
        "task": name,
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "doc_to_text": "Country: Spain\nCapital: Madrid\n\nCountry: {{country}}\nCapital:",
        "doc_to_target": "city",
    }
    return ConfigurableTask(config=config | settings)


folder = demo_model_folder()
model = AutoModelForCausalLM.from_pretrained(folder)
model = mixpass.compile(model)  # the one added line

tasks = {
    "write": capitals_task(
        "write",
        output_type="generate_until",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 8},
        metric_list=[{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    ),
    "choose": capitals_task(
        "choose", output_type="multiple_choice", doc_to_choice=list(CAPITALS.values()), metric_list=[{"metric": "acc"}]
    ),
}
report = evaluate(HFLM(model, tokenizer=AutoTokenizer.from_pretrained(folder), batch_size=4), tasks, bootstrap_iters=0)
print("written exactly:", report["results"]["write"]["exact_match,none"])
print("chosen rightly:", report["results"]["choose"]["acc,none"])
