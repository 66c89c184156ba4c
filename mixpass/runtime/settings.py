"""How a request's tokens are chosen and when it ends, in transformers' own processors and criteria."""

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
import transformers as hf
from transformers.generation import GenerationMode

from mixpass.errors import MixpassError, RequestError
from mixpass.hf import transformers_private

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Criterion = Callable[..., Any]

# These read a row's scores and nothing else, so any rows with equal settings go through them together.
FILTERS = (
    hf.TemperatureLogitsWarper,
    hf.TopHLogitsWarper,
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
    hf.TypicalLogitsWarper,
    hf.EpsilonLogitsWarper,
    hf.EtaLogitsWarper,
    hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
)
# The usual ones, each with its one number. Rows that differ only in these numbers can go through them together.
ROW_NUMBERS: dict[type, str] = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
MINIMUM_LENGTHS: dict[type, Callable[[Any], int]] = {
    hf.MinLengthLogitsProcessor: lambda rule: rule.min_length,
    hf.MinNewTokensLengthLogitsProcessor: lambda rule: rule.prompt_length_to_skip + rule.min_new_tokens,
}
MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.ASSISTED_GENERATION)
UNSERVED_FIELDS = (
    "output_attentions",
    "output_hidden_states",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "speculation_type",
)

# These bound what one request can add to a step that others share. docs/limits.md has their table.
MOST_END_TOKENS, MOST_PHRASES, MOST_LISTED_IDS = 4096, 4096, 2**18
MOST_STOP_STRINGS, STOP_STRING_AREA, LONGEST_NGRAM = 256, 8192, 1024
SEED_BITS, MOST_LOGPROB_ENTRIES = 1024, 2**24
LARGEST_INTEGER = 2**63 - 1  # that torch takes

LENGTHS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
NGRAM_SIZES = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "max_matching_ngram_size")
PENALTIES = ("repetition_penalty", "encoder_repetition_penalty")
NUMBERS = ("temperature", "top_k", "min_p", "guidance_scale", "max_time", *PENALTIES)


@dataclass(eq=False, frozen=True, kw_only=True)
class SamplingSettings:
    """Requests that share one object are processed as a batch wherever their lengths are equal."""

    processors: tuple[Processor, ...] = ()  # they get the ids so far
    filters: tuple[Processor, ...] = ()  # they follow the processors
    held_back: tuple[int, ...] = ()  # tokens that are ruled out until the ids shown are `min_length` long
    min_length: int = 0
    do_sample: bool = False
    end_tokens: frozenset[int] = frozenset()
    criteria: tuple[Criterion, ...] = ()  # besides the end tokens and the length
    keeps_scores: bool = False
    keeps_logits: bool = False

    @classmethod
    def of(cls, config: Any, processors: Iterable[Processor], criteria: Iterable[Criterion]) -> "SamplingSettings":
        head, filters = list[Any](processors), list[Processor]()
        while head and type(head[-1]) in FILTERS:
            filters.insert(0, head.pop())
        held_back, min_length = tuple[int, ...](), 0
        if head and all(type(each) in MINIMUM_LENGTHS for each in head):
            # These differ with each prompt's length, so calling them would cost a pass over the scores for each row.
            banned = {tuple(each.eos_token_id.flatten().tolist()) for each in head}
            if len(banned) == 1:
                held_back, min_length, head = banned.pop(), max(MINIMUM_LENGTHS[type(each)](each) for each in head), []
        ends = [each for each in criteria if isinstance(each, hf.EosTokenCriteria) and is_stock(each)]
        return cls(
            processors=tuple(head),
            filters=tuple(filters),
            held_back=held_back,
            min_length=min_length,
            do_sample=bool(config.do_sample),
            end_tokens=frozenset(token for each in ends for token in each.eos_token_id.flatten().tolist()),
            criteria=tuple(each for each in criteria if each not in ends),
            keeps_scores=bool(config.output_scores),
            keeps_logits=bool(config.output_logits),
        )

    @cached_property
    def filters_key(self) -> str:
        """A key that is equal for equal filters."""
        return self._describe_filters({})

    @cached_property
    def filters_kind(self) -> str:
        """A key that is equal for filters that differ only in their `ROW_NUMBERS`."""
        usual = all(type(each) in ROW_NUMBERS for each in self.filters)
        return self._describe_filters(ROW_NUMBERS) if usual else self.filters_key

    def _describe_filters(self, left_out: dict[type, str]) -> str:
        described: list[Any] = []
        for each in self.filters:
            values = (value for name, value in vars(each).items() if name != left_out.get(type(each)))
            described += type(each), *(value.tolist() if torch.is_tensor(value) else value for value in values)
        return repr(described)  # A tensor's own `repr` rounds.


def is_stock(callback: object) -> bool:
    """Whether this is one of transformers' own classes, and not a caller's subclass of it."""
    return type(callback).__module__.startswith("transformers.generation.")


def has_stateful_processor(config: Any) -> bool:
    """Guidance and watermarks must be called once for each token, in order."""
    return config.guidance_scale not in (None, 1) or config.watermarking_config is not None


def unserved_reason(config: Any) -> str | None:
    """The setting, if any, that only transformers' own loop can honour."""
    if (mode := config.get_generation_mode()) not in MODES:
        return mode.value.replace("_", " ")
    if config.cache_implementation not in (None, "dynamic", "paged"):
        return f"cache_implementation={config.cache_implementation!r}"
    if getattr(config, "is_assistant", None):
        return "as another model's assistant"
    return next((name for name in UNSERVED_FIELDS if getattr(config, name, None)), None)


@contextmanager
def invalid_settings_refused() -> Iterator[None]:
    try:
        yield
    except MixpassError:
        raise
    except Exception as error:  # transformers raises whatever a value happens to set off
        raise RequestError(str(error)) from error


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"{what} is over the limit of {limit:,}")


def check_config(config: Any, vocab_size: int, negative_prompt_ids: Any = None) -> None:
    """Refuses the invalid settings that transformers finds late, or never."""
    if negative_prompt_ids is not None:
        if not torch.is_tensor(ids := negative_prompt_ids) or ids.ndim != 2 or ids.is_meta or not ids.numel():
            raise RequestError("negative_prompt_ids must be a tensor of shape [batch, length] that holds token ids")
        if ids.dtype not in (torch.int32, torch.int64):
            raise RequestError(f"negative_prompt_ids must hold whole token ids, not {ids.dtype}")
        check_ids(ids.flatten().tolist(), vocab_size, "negative_prompt_ids")
    for name in (*LENGTHS, *NGRAM_SIZES):
        if (count := getattr(config, name)) is not None and not _is_whole(count):
            raise RequestError(f"{name} must be a whole number, not {count!r}")
    for name in NGRAM_SIZES:
        check_limit(getattr(config, name) or 0, LONGEST_NGRAM, name)
    for name in NUMBERS:
        if (number := getattr(config, name)) is not None and not _is_number(number):
            raise RequestError(f"{name} must be a number, not {number!r}")
        if number is not None and not isinstance(number, float):
            check_limit(abs(number), LARGEST_INTEGER, name)
    if isinstance(config.do_sample, str):
        raise RequestError(f"do_sample must be True or False, not {config.do_sample!r}")
    if config.do_sample and config.top_p is not None and not 0 <= config.top_p <= 1:
        raise RequestError(f"top_p must be from 0 to 1, not {config.top_p!r}")
    if torch.is_tensor(config.max_time):
        raise RequestError("max_time must be a number, not a tensor")
    _check_listed_ids(config, vocab_size)
    stops = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
    check_limit(len(stops), MOST_STOP_STRINGS, "the number of stop_strings")
    # transformers makes a table of this many columns for each token of the vocabulary.
    area = len(stops) * max(map(len, stops), default=0)
    check_limit(area, STOP_STRING_AREA, "the number of stop_strings times the longest's length")


def _is_number(value: Any) -> bool:
    value = value.item() if torch.is_tensor(value) else value
    return isinstance(value, Real) and value == value


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value % 1 == 0


def _listed_ids(given: Any, name: str) -> list[int]:
    """One id, or any nest of them, as a flat list."""
    given = given.tolist() if torch.is_tensor(given) else given
    ids = np.array(list(given) if isinstance(given, Set) else given, dtype=object).ravel().tolist()
    check_limit(len(ids), MOST_LISTED_IDS, f"the number of ids in {name}")
    for token in ids:
        if type(token) is not int and (isinstance(token, bool) or not _is_whole(token)):
            raise RequestError(f"{name} must hold whole token ids, not {token!r}")
    return ids


def _check_listed_ids(config: Any, vocab_size: int) -> None:
    # These may lie outside the vocabulary, as an `eos_token_id` of -1 does.
    for name in ("eos_token_id", "pad_token_id", "bos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        if (given := getattr(config, name)) is not None:
            ids = _listed_ids(given, name)
            if name == "eos_token_id":
                check_limit(len(ids), MOST_END_TOKENS, "the number of ids in eos_token_id")
    biases = config.sequence_bias or []
    named = {
        "bad_words_ids": config.bad_words_ids or [],
        "sequence_bias": biases if isinstance(biases, dict) else [tokens for tokens, _ in biases],
        "forced_bos_token_id": [config.forced_bos_token_id or []],
        "forced_eos_token_id": [config.forced_eos_token_id or []],
    }
    for name, groups in named.items():
        total = phrases = 0
        for group in groups:
            check_ids(ids := _listed_ids(group, name), vocab_size, name)
            check_limit(total := total + len(ids), MOST_LISTED_IDS, f"the number of ids in {name}")
            phrases += len(ids) > 1
        check_limit(phrases, MOST_PHRASES, f"the number of entries of several tokens in {name}")


def check_ids(ids: list[int], vocab_size: int, name: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        stray = next(token for token in ids if not 0 <= token < vocab_size)
        raise RequestError(f"{name} holds token id {stray}, outside the vocabulary of {vocab_size}")


def setting_sources(model: Any, generation_config: Any, fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [fields, getattr(generation_config, "__dict__", {}), vars(model.generation_config)]


def prepare_config(model: Any, generation_config: Any, fields: dict[str, Any]) -> tuple[Any, dict[str, bool]]:
    """transformers' precedence: keywords, the given config, the model's config, the defaults.

    Also says which lengths nobody set, in the keywords of `_prepare_generated_length`.
    """
    config, unknown = transformers_private.prepare_generation_config(model, generation_config, **fields)
    if reason := unserved_reason(config) or ("token_healing" if config.token_healing else None):
        raise RequestError(f"the engine cannot serve {reason}; call generate for that")
    if unknown:
        raise RequestError(f"unknown generation settings: {', '.join(unknown)}")
    sources = setting_sources(model, generation_config, fields)
    defaults = {
        f"has_default_{name}": all(source.get(name) is None for source in sources)
        for name in ("max_length", "min_length")
    }
    return config, defaults
