"""Structured output: llguidance says which tokens may come next under a JSON schema, a regex or a Lark grammar."""

import copy
import functools
import json
import math
import re
import threading
import weakref
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from mixpass.errors import RequestError
from mixpass.hf.spellings import Spellings
from mixpass.hf.tokenizer import known_ids
from mixpass.hf.tool_formats import REASONING_MARKS, THINK, ReasoningMarks
from mixpass.runtime.lark import MOST_OPTIONAL_KEYS, json_rule, token_rule
from mixpass.runtime.settings import check_limit

CONSTRAINTS = ("json_schema", "regex", "grammar")  # the keywords of `generate` and `submit`
LONGEST_GRAMMAR = 2**20  # characters
NEWLINES = r"/\n{1,2}/?"
KEPT_GRAMMARS = 16
STAND_IN = "<|end of grammar|>"


class Matcher:
    """One sequence's place in its grammar.

    Each call is given all of the new tokens, and the matcher rolls back or goes forward to meet them. So rejected
    drafts, preemption and interrupted steps need no care.
    """

    def __init__(self, compiled: Any, vocabulary: "Vocabulary", end_tokens: list[int]) -> None:
        self._compiled, self._vocabulary, self._ends = compiled, vocabulary, end_tokens
        self._taken: list[int] = []

    @functools.cached_property
    def _parser(self) -> Any:
        """Made late, so that a request which waits in the queue holds no copy."""
        return self._compiled.deep_copy()

    def mask(self, tokens: list[int]) -> np.ndarray:
        """A bit for each token that may follow these, in words of 64."""
        size = -(-self._vocabulary.size // 64) * 64
        if not self._follow(tokens):  # They end in a draft that will be rejected.
            return np.full(size // 64, -1, np.int64)
        allowed = np.unpackbits(np.frombuffer(self._parser.compute_bitmask(), np.uint8), count=size, bitorder="little")
        self._raise_any_error()
        allowed[self._vocabulary.stand_in :][:1] = False
        allowed[self._ends] = self._parser.is_accepting()
        return np.packbits(allowed, bitorder="little").view(np.int64)

    def check(self, tokens: list[int]) -> None:
        """A greedy search picks some token even when other settings have ruled out all that the mask allows."""
        if tokens[-1] not in self._ends and not self._follow(tokens):
            raise RequestError("the other settings rule out every token that the grammar allows")

    def _follow(self, tokens: list[int]) -> bool:
        taken = self._taken
        common = min(len(taken), len(tokens))
        while taken[:common] != tokens[:common]:
            common -= 1
        self._taken = []  # An interrupt leaves this empty, and the next call starts afresh.
        # llguidance cannot roll back a grammar that has max_tokens= or stop=, or a parser that a draft made fail.
        if not (common and self._parser.rollback(len(taken) - common)):
            self._parser, common = self._compiled.deep_copy(), 0
        self._taken = tokens[: common + self._parser.try_consume_tokens(tokens[common:])]
        self._raise_any_error()
        return len(self._taken) == len(tokens)

    def _raise_any_error(self) -> None:
        if self._parser.is_error():
            raise _refusal("followed", self._parser.get_error())


def as_bias(words: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Rows of `Matcher.mask` as 0 for a token that is allowed, and minus infinity for the rest."""
    return F.embedding(words.view(torch.uint8).int(), _bias_of_bytes(words.device)).flatten(1)[:, :vocab_size]


@functools.cache
def _bias_of_bytes(device: torch.device) -> torch.Tensor:
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return torch.where(bits.bool(), 0.0, -math.inf).float()


class _PythonTokenizer:
    """What llguidance asks of a tokenizer that it cannot read as JSON."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int) -> None:
        spellings, self._tokenizer = Spellings(tokenizer), weakref.proxy(tokenizer)
        self.eos_token_id = end = max(size, max(known_ids(tokenizer)) + 1)
        self.tokens = [*map(spellings.__getitem__, range(end)), STAND_IN.encode()]
        self.special_token_ids = [*spellings.special, end]

    def __call__(self, text: str | bytes) -> list[int]:
        return list(self._tokenizer.encode(text if isinstance(text, str) else text.decode(), add_special_tokens=False))


class Vocabulary:
    """A tokenizer as llguidance reads it, and the grammars last compiled for it. A real one takes a second to make."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        import llguidance

        # llguidance wants one end token, but each request has its own. So it gets a stand-in that is never allowed.
        if getattr(tokenizer, "is_fast", False):
            backend = copy.copy(tokenizer.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            backend.add_special_tokens([STAND_IN])
            end = backend.token_to_id(STAND_IN)
            self._tokens = llguidance.LLTokenizer(backend.to_str(), max(size, end + 1), end)
        else:
            self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_PythonTokenizer(tokenizer, size)))
        self.size, self.stand_in = size, self._tokens.eos_token
        self._marks = {
            marks: [tokenizer.encode(mark, add_special_tokens=False) for mark in marks] for marks in REASONING_MARKS
        }
        self.compile = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def _compile(self, answer: str, reasoning: str, marks: ReasoningMarks = THINK) -> Any:
        """`reasoning` is "begun", "possible" or "none". llguidance releases the GIL as it works."""
        import llguidance

        think, thought = self._marks[marks]
        if len(thought) == 1 and self._tokens.is_special_token(thought[0]):
            rules = f"thought: /(?s:.*)/ {token_rule(thought)}"
        else:
            rules = f"thought[lazy]: /(?s:.*){llguidance.regex_to_lark(re.escape(marks.closing))}/"
        opening = {
            "begun": f"thought {NEWLINES}",
            "possible": rf"(/\n/? {token_rule(think)} thought {NEWLINES})?",
            "none": "",
        }
        start = {"lark_grammar": f"start: {opening[reasoning]} @answer\n{rules}"}
        whole = json.dumps({"grammars": [start, {"name": "answer", "lark_grammar": answer}]})
        limits = llguidance.LLParserLimits(max_items_in_row=8 * MOST_OPTIONAL_KEYS, verbose_errors=False)
        compiled = llguidance.LLMatcher(self._tokens, whole, log_level=0, limits=limits)
        compiled.compute_bitmask()  # It finds a grammar that nothing matches, and its work is copied with the rest.
        if compiled.is_error():
            raise _refusal("compiled", compiled.get_error())
        return compiled


_vocabularies: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], Vocabulary]] = weakref.WeakKeyDictionary()
_making = threading.Lock()


def vocabulary_of(tokenizer: Any, size: int) -> Vocabulary:
    if find_spec("llguidance") is None:
        raise RequestError('structured output needs llguidance, which comes with "mixpass[serve]"')
    with _making:
        made, key = _vocabularies.setdefault(tokenizer, {}), (size, len(tokenizer))
        if key not in made:
            try:
                made[key] = Vocabulary(tokenizer, size)
            except ValueError as error:
                raise RequestError(f"structured output cannot use this tokenizer: {error}") from error
        return made[key]


def default_end_token(constraints: dict[str, Any], tokenizer: Any, *sources: dict[str, Any]) -> dict[str, Any]:
    """An answer under a grammar needs an end token. Where no source of settings names one, the tokenizer's serves."""
    unnamed = all(source.get("eos_token_id") is None for source in sources)
    wanted = unnamed and any(value is not None for value in constraints.values())
    return {"eos_token_id": getattr(tokenizer, "eos_token_id", None)} if wanted else {}


def make_matcher(
    constraints: dict[str, Any], tokenizer: Any, vocab_size: int, config: Any, prompt: list[int]
) -> Matcher | None:
    """`constraints` has the keywords of `CONSTRAINTS`. `config` has been through transformers' preparation."""
    given = {name: value for name, value in constraints.items() if value is not None}
    if not given:
        return None
    if len(given) > 1:
        raise RequestError(f"give only one of {' and '.join(given)}")
    ((name, value),) = given.items()
    if tokenizer is None:
        raise RequestError(f"{name} needs tokenizer=")
    ends = [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).long().flatten().tolist()
    if not (ends := [token for token in ends if 0 <= token < vocab_size]):
        raise RequestError(f"{name} needs an end token to close the answer: set eos_token_id")
    if config.min_new_tokens or (config.min_length or 0) > len(prompt):
        raise RequestError(f"{name} decides when the answer may end, so it cannot have a minimum length")
    vocabulary = vocabulary_of(tokenizer, vocab_size)
    return Matcher(vocabulary.compile(_as_lark(name, value), *_reasoning_after(tokenizer, prompt)), vocabulary, ends)


def _as_lark(name: str, value: Any) -> str:
    from llguidance import regex_to_lark

    if name == "json_schema":
        lark = f"start: {json_rule(value)}"
    elif not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {type(value).__name__}")
    else:
        lark = f"start: /{regex_to_lark(value)}/" if name == "regex" else value
    check_limit(len(lark), LONGEST_GRAMMAR, "the grammar's length in characters")
    return lark


def _reasoning_after(tokenizer: Any, prompt: list[int]) -> tuple[str, ReasoningMarks]:
    """Some chat templates open the reasoning, some close it, and some leave it to a model that has a token for it."""
    tail = tokenizer.decode([token for token in prompt[-16:] if 0 <= token < len(tokenizer)]).rstrip()
    for marks in REASONING_MARKS:
        if tail.endswith(marks):
            return "begun" if tail.endswith(marks.opening) else "none", marks
    for marks in REASONING_MARKS:
        is_known = marks.closing in str(tokenizer.chat_template)
        if is_known and len(tokenizer.encode(marks.opening, add_special_tokens=False)) == 1:
            return "possible", marks
    return "none", THINK


def _refusal(verb: str, message: str) -> RequestError:
    """llguidance goes on to quote the grammar, which the caller did not write in that form."""
    cause = re.split(r"\n +\d+ \| |\n<non-verbose", message)[0].replace("NoExtensionBias", "no text can match it")
    return RequestError(f"the grammar cannot be {verb}: " + re.sub(r"^at \d+\(\d+\): ", "", cause)[:1000])
