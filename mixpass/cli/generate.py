"""`mixpass generate`"""

import argparse
import json
import math
import sys
from typing import Any

from tqdm import tqdm

from mixpass.cli.arguments import compile_options
from mixpass.cli.prompts import Prompt, read_prompts, token_ids
from mixpass.cli.tokenizer import load_tokenizer
from mixpass.errors import RequestError

NO_TEMPLATE = (
    "mixpass: there is no chat template, so prompts are continued as raw text. "
    "Give one with --chat-template FILE, or pass --raw if that is what you want."
)


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    named = {name: getattr(arguments, name) for name in ("temperature", "top_p", "top_k")}
    sampling = {name: setting for name, setting in named.items() if setting is not None}
    for name, setting in sampling.items():
        if not 0 <= setting <= (1 if name == "top_p" else math.inf):
            raise RequestError(f"--{name.replace('_', '-')} cannot be {setting}")
    if arguments.temperature == 0:
        if len(sampling) > 1:
            raise RequestError("--top-p and --top-k are for sampling, which --temperature 0 turns off")
        sampling = {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    return {**sampling, "max_new_tokens": arguments.max_new_tokens}


def _write(arguments: argparse.Namespace, prompts: list[Prompt], index: int, result: dict[str, Any]) -> None:
    place, record = prompts[index]
    if "error" in result:
        tqdm.write(f"mixpass: {place}: {result['error']}", file=sys.stderr)
    if arguments.json or arguments.file:
        tqdm.write(json.dumps({"index": index, "input": record, **result}))
    elif "text" in result:
        tqdm.write(result["text"] if len(prompts) == 1 else f"[{index + 1}] {record['prompt']}\n{result['text']}\n")
    sys.stdout.flush()


def run(arguments: argparse.Namespace) -> int:
    """A prompt that fails is reported, and costs the others nothing; the exit status is then 1."""
    options, settings = compile_options(arguments), _settings(arguments)
    prompts = [Prompt(f"prompt {number}", {"prompt": text}) for number, text in enumerate(arguments.prompts, start=1)]
    prompts += read_prompts(arguments.file) if arguments.file else []
    if not prompts:
        raise RequestError(f"{arguments.file} holds no prompt" if arguments.file else "give a PROMPT, or --file")
    tokenizer = load_tokenizer(arguments)
    if not (arguments.raw or tokenizer.chat_template):
        print(NO_TEMPLATE, file=sys.stderr)
    from mixpass.cli.loading import compile_model, load_model  # slow, so after the checks above
    from mixpass.hf.tokenizer import known_ids

    known = known_ids(tokenizer)
    engine = compile_model(load_model(arguments), options).engine
    indices, failed = {}, False
    for index, prompt in enumerate(prompts):
        seed = None if arguments.seed is None else arguments.seed + index
        try:
            ids = token_ids(tokenizer, prompt.record, arguments.raw)
            indices[engine.submit(ids, seed=seed, tokenizer=tokenizer, **settings)] = index
        except RequestError as error:
            failed = True
            _write(arguments, prompts, index, {"finish_reason": "error", "error": str(error)})
    with tqdm(total=len(indices), desc="Generating", unit="prompt", disable=None, leave=False) as bar:
        while engine.busy:
            for request in engine.step().requests:
                if request.finish_reason:
                    failed |= request.error is not None
                    text = tokenizer.decode(
                        [each for each in request.tokens if each in known], skip_special_tokens=True
                    )
                    result = {"error": str(request.error)} if request.error else {"text": text}
                    _write(arguments, prompts, indices[request], {"finish_reason": request.finish_reason, **result})
                    bar.update()
    return int(failed)
