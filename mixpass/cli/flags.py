"""The flags that several subcommands share."""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mixpass.config import CHOICES, OPTIONAL_SIZES, SIZES, SWITCHES, WEIGHTS, Options

LOOKUP_TOKENS = 16


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _count_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else count(text)


def _seconds_or_none(text: str) -> float | None:
    if text.lower() == "none":
        return None
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, or none")


NUMBER_PARSERS: dict[str, Callable[[str], float | None]] = {
    **dict.fromkeys(SIZES, count),
    **dict.fromkeys(OPTIONAL_SIZES, _count_or_none),
    **{option.name: _seconds_or_none for option in dataclasses.fields(Options) if option.type == float | None},
}


def _device_map(text: str) -> str | dict[str, Any]:
    if not text.lstrip().startswith("{"):
        return {"": text} if text == "disk" else text
    try:
        places = dict(json.loads(text))
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not places:
        raise argparse.ArgumentTypeError(f"{text!r} names no module")
    return places


def _memory_limit(text: str) -> tuple[int | str, int | str]:
    device, _, size = text.removeprefix("cuda:").partition("=")
    if not (device and size):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device and a size, such as 0=40GiB or cpu=100GiB")
    return int(device) if device.isdecimal() else device, int(size) if size.isdecimal() else size


def add_answer(parser: argparse.ArgumentParser, max_new_tokens: int | None) -> None:
    limit = f"default: {max_new_tokens or 'the rest of the context'}"
    parser.add_argument("--system", metavar="TEXT", help="a system message that opens each conversation")
    parser.add_argument("--max-new-tokens", type=count, default=max_new_tokens, metavar="N", help=limit)
    parser.add_argument("--temperature", type=float, help="0 is greedy; default: the model's generation config")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--seed", type=int, help="prompt number i, from 0, is sampled with this seed plus i")
    parser.add_argument("--json-schema", metavar="FILE|JSON", help="every answer is JSON that fits this schema")
    parser.add_argument(
        "--thinking", action=argparse.BooleanOptionalAction, help="reason before answering; default: the template's"
    )


def add_serving(parser: argparse.ArgumentParser) -> None:
    """The flags for drafting and sharding, of the commands that answer prompts."""
    speculation = parser.add_argument_group("speculative decoding (see docs/engine.md)")
    drafts = speculation.add_mutually_exclusive_group()
    drafts.add_argument(
        "--prompt-lookup-num-tokens",
        type=count,
        metavar="N",
        help=f"guess up to N tokens that followed the same words before; default: {LOOKUP_TOKENS}",
    )
    drafts.add_argument("--no-prompt-lookup", action="store_true", help="guess nothing")
    drafts.add_argument(
        "--use-mtp", action="store_true", help="guess with the checkpoint's multi-token prediction layer"
    )
    drafts.add_argument("--assistant-model", metavar="NAME_OR_FOLDER", help="guess with this smaller model")
    speculation.add_argument("--num-draft-tokens", type=count, metavar="N", help="the most that those two guess a step")
    parser.add_argument_group("under torchrun (see docs/devices.md)").add_argument(
        "--replicate-experts", action="store_true", help="every rank holds all experts, and only the rest is sharded"
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    """A flag for each option of `compile`, with dashes, and with underscores as LightLLM spells it."""
    group = parser.add_argument_group(
        "options of mixpass.compile (see docs/options.md)", argument_default=argparse.SUPPRESS
    )
    kinds: dict[str, dict[str, Any]] = {name: {"choices": choices} for name, choices in CHOICES.items()}
    kinds |= {name: {"action": argparse.BooleanOptionalAction} for name in SWITCHES}
    kinds |= {name: {"type": parse, "metavar": "N"} for name, parse in NUMBER_PARSERS.items()}
    for name, kind in kinds.items():
        group.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), **kind)
    meaning = "use CUDA graphs if the model allows"
    group.add_argument("--auto-cuda-graphs", dest="cuda_graphs", action="store_const", const="auto", help=meaning)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="of the weights"
    )
    parser.add_argument("--weights", choices=WEIGHTS, help="pack a plain checkpoint's weights while it loads")
    parser.add_argument("--tokenizer", metavar="NAME_OR_FOLDER", help="default: MODEL's own")
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the tokenizer's")
    parser.add_argument(
        "--allow-control-tokens",
        action="store_true",
        help="a marker of the chat template that a message quotes is the real marker, not text",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run Python code that comes with the model or the tokenizer"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--device", help="default: cuda if there is one, else cpu")
    place.add_argument(
        "--device-map",
        type=_device_map,
        metavar="MAP",
        help="auto, balanced, sequential, disk, or a JSON object of modules and their devices (docs/devices.md)",
    )
    parser.add_argument(
        "--max-memory",
        type=_memory_limit,
        action="append",
        metavar="DEVICE=SIZE",
        help="for the weights under --device-map, such as 0=40GiB or cpu=100GiB; give one for each device to use",
    )
    parser.add_argument("--offload-folder", metavar="FOLDER", help="for weights that --device-map leaves on disk")
    parser.add_argument(
        "--offload-experts",
        choices=["auto", "cpu", "disk", "off"],
        help="where the experts' weights stay; default: auto, which offloads them if the model does not fit",
    )
    parser.add_argument("--max-expert-memory", metavar="SIZE", help="the most for offloaded experts, such as 12GB")
