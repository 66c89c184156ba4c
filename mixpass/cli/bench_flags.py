"""The flags of `mixpass bench`."""

import argparse
import math
from pathlib import Path
from typing import Any

from mixpass.cli.flags import NUMBER_PARSERS, add_model, add_options, count
from mixpass.config import CHOICES, FALSE_WORDS, SWITCHES, TRUE_WORDS

SYNTHETIC: dict[str, Any] = {"requests": 16, "prompt_tokens": 256, "new_tokens": 64, "rate": None}


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def lengths(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    bounds = count(least), count(most if dash else least)
    if bounds[0] > bounds[1]:
        raise argparse.ArgumentTypeError(f"{text!r} runs backwards")
    return bounds


def rate(text: str) -> float | None:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return float(text) if math.isfinite(float(text)) else None  # "inf" is all at once, and JSON has no word for it


def _setting(name: str, word: str) -> Any:
    if name in SWITCHES:
        if word == "auto":  # `Options` refuses it where it has no meaning.
            return word
        if word.lower() not in TRUE_WORDS + FALSE_WORDS:
            raise argparse.ArgumentTypeError(f"{name} is on or off, not {word!r}")
        return word.lower() in TRUE_WORDS
    return word if name in CHOICES else NUMBER_PARSERS[name](word)


def comparison(text: str) -> tuple[str, dict[str, Any]]:
    """Parses OPTION=A,B into the option's name, and a dict from each word to its value."""
    name, _, listed = text.partition("=")
    name, words = name.replace("-", "_"), [word.strip() for word in listed.split(",")]
    if name not in (known := (*CHOICES, *SWITCHES, *NUMBER_PARSERS)):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of the options {', '.join(known)}")
    if not 1 < len(set(words)) == len(words):
        raise argparse.ArgumentTypeError(f"give two or more different settings, as in {name}=A,B")
    return name, {word: _setting(name, word) for word in words}


def add(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    load = parser.add_argument_group("arrivals")
    for name, kind, metavar, meaning in [
        ("requests", count, "N", "default: {}"),
        ("prompt_tokens", lengths, "N[-M]", "a length or a range; default: {}"),
        ("new_tokens", lengths, "N[-M]", "a length or a range; default: {}"),
        ("rate", rate, "R", "Poisson arrivals a second; default: all at once"),
    ]:
        flag = f"--{name.replace('_', '-')}"
        load.add_argument(flag, type=kind, metavar=metavar, help=meaning.format(SYNTHETIC[name]))
    load.add_argument("--trace", type=Path, metavar="FILE", help="JSON Lines of arrivals, in place of the four above")
    load.add_argument("--concurrency", type=count, metavar="N", help="put arrivals off while N are unfinished")
    load.add_argument("--shared-prefix", type=_count_or_zero, default=0, metavar="N", help="tokens before each prompt")
    load.add_argument("--seed", type=int, default=0, help="of the times, lengths and token ids")

    method = parser.add_argument_group("measuring")
    method.add_argument(
        "--compare",
        type=comparison,
        action="append",
        default=[],
        metavar="OPTION=A,B",
        help="run each setting of an option below, and give ratios to the last; repeat it for all combinations",
    )
    method.add_argument("--repeats", type=count, default=1, metavar="N", help="interleaved; medians are reported")
    method.add_argument(
        "--warm-ups", type=_count_or_zero, default=0, metavar="N", help="unmeasured runs before each run"
    )
    method.add_argument("--steady", action="store_true", help="leave out the ramp-up and the drain")
    method.add_argument("--json", type=Path, metavar="FILE", help="write the figures and every token's time")
    method.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf; needs mixpass[plot]")
    add_options(parser)
