"""From a call's body to its choices, each with a checked request that is not yet queued."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mixpass.errors import RequestError
from mixpass.hf.model import context_length
from mixpass.hf.spellings import Spellings
from mixpass.runtime.engine import Engine
from mixpass.runtime.settings import check_ids
from mixpass.serving import sampling
from mixpass.serving.chats import template_arguments
from mixpass.serving.choice import Choice, Echo
from mixpass.serving.protocol import ApiError, Body, ChatBody, CompletionBody, listed
from mixpass.serving.text import Transcript

COMPLETION_TOKENS = 16  # OpenAI's default
TOO_LONG = "context_length_exceeded"


@contextmanager
def _blaming(param: str | None, errors: type[Exception] = RequestError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ApiError(str(error), param) from error


class Prompts:
    """Any thread may call it, while the engine steps."""

    def __init__(
        self, engine: Engine, tokenizer: Any, settings: dict[str, Any] | None = None, past_context: bool = False
    ) -> None:
        """`settings` go to every request. With `past_context`, only the cache limits a sequence's length."""
        self._settings = settings or {}
        self.engine, self.tokenizer, self.spellings = engine, tokenizer, Spellings(tokenizer)
        context, cache = context_length(engine.model), engine.stats.total_pages * engine.options.page_size
        self.context = cache if past_context else min(context, cache)
        self._limit = f"the model's context is {context} tokens"
        if self.context != context:
            self._limit = f"the cache, which --max-cache-tokens sets, limits the context to {cache} tokens"

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("it must be at least 1, unless echo is set", "max_tokens")
        choices: list[Choice] = []
        for number, prompt in enumerate(body.prompt):
            param = f"prompt[{number}]" if len(body.prompt) > 1 else "prompt"
            ids, echo = self._completion_prompt(body, prompt, param)
            new_tokens = self._new_tokens(ids, param, body.max_tokens, "max_tokens", COMPLETION_TOKENS)
            scoring = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
            choices += self._choices(body, ids, new_tokens, scoring, len(choices), echo)
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if body.max_tokens not in (None, asked := getattr(body, limit)):
            raise ApiError("it differs from max_completion_tokens: give one of them", "max_tokens")
        if asked == 0:
            raise ApiError("it must be at least 1", limit)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("it needs logprobs to be true", "top_logprobs")
        ids = self._chat_prompt(body)
        new_tokens = self._new_tokens(ids, "messages", asked, limit, self.context)
        return self._choices(body, ids, new_tokens, {"logprobs": body.top_logprobs if body.logprobs else None})

    def _completion_prompt(self, body: CompletionBody, prompt: Any, param: str) -> tuple[list[int], Echo | None]:
        if isinstance(prompt, list):
            self._check_ids(prompt, param)
            return prompt, self._spelled(prompt) if body.echo else None
        self._check_opening(prompt, param)
        spans = body.echo and self.tokenizer.is_fast  # a tokenizer written in Python gives none
        encoded = self.tokenizer(
            prompt, add_special_tokens=body.add_special_tokens, return_offsets_mapping=spans, verbose=False
        )
        if not spans:
            return encoded.input_ids, self._matched(prompt, encoded.input_ids) if body.echo else None
        offsets, reached = [], 0
        for start, end in encoded.offset_mapping:  # a span may leave out its token's leading space
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return encoded.input_ids, Echo(prompt, offsets)

    def _matched(self, prompt: str, ids: list[int]) -> Echo:
        """A token that the prompt does not spell out, such as an added BOS, takes up none of it."""
        transcript, offsets, raw, at = Transcript(), [], prompt.encode(), 0
        for token in ids:
            offsets.append(transcript.length)
            forms = self.spellings[token], self.spellings[token].removeprefix(b" "), b""
            transcript.add(spelling := next(form for form in forms if raw.startswith(form, at)))
            at += len(spelling)
        return Echo(prompt, offsets)

    def _spelled(self, ids: list[int]) -> Echo:
        transcript, offsets, texts = Transcript(), [], []
        for token in ids:
            offsets.append(transcript.length)
            texts.append(transcript.add(self.spellings[token]))
        return Echo("".join(texts) + transcript.add(b"", last=True), offsets)

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        apply = partial(self.tokenizer.apply_chat_template, **template_arguments(body, self.tokenizer))
        with _blaming("messages", Exception):  # a template raises what it likes
            text = apply(tokenize=False)
            text.encode()  # a template's settings may hold half of a surrogate pair
        self._check_opening(text, "messages")
        with _blaming("messages", Exception):
            # Not the ids of `text`: a tokenizer may ask that special tokens which a message spells out stay text.
            return list(apply(tokenize=True, return_dict=False, tokenizer_kwargs={"verbose": False}))

    def _check_opening(self, text: str, param: str) -> None:
        """A text far beyond the context is refused by its opening: all of it could take gigabytes to tokenise."""
        opening = 16 * self.context
        while opening < len(text):
            if len(self.tokenizer(text[:opening], verbose=False).input_ids) > 2 * self.context:
                raise ApiError(f"{self._limit}, and the prompt has over twice that", param, code=TOO_LONG)
            opening *= 2

    def _check_ids(self, ids: list[int], param: str) -> None:
        with _blaming(param):
            check_ids(ids, self.engine.vocab_size, "it")

    def _new_tokens(self, ids: list[int], param: str, asked: int | None, limit: str, default: int) -> int:
        if not ids:
            raise ApiError("it is empty", param)
        self._check_ids(ids, param)
        room, fault = self.context - len(ids), f"{self._limit}, and the prompt has {len(ids)}"
        if room < (0 if asked == 0 else 1):
            raise ApiError(fault, param, code=TOO_LONG)
        if asked is not None and asked > room:
            raise ApiError(f"{fault}, which leaves {room}, not {asked}", limit, code=TOO_LONG)
        return min(default, room) if asked is None else asked

    def _choices(
        self,
        body: Body,
        ids: list[int],
        new_tokens: int,
        scoring: dict[str, Any],
        first: int = 0,
        echo: Echo | None = None,
    ) -> list[Choice]:
        if body.min_tokens > new_tokens:
            raise ApiError(f"it is more than the {new_tokens} tokens that the answer may have", "min_tokens")
        self._check_ids(list(body.logit_bias), "logit_bias")
        self._check_ids(body.stop_token_ids, "stop_token_ids")
        config = self.engine.model.generation_config
        stops = [*body.stop, *listed(config.stop_strings or [])]  # the engine would leave the model's own in the text
        settings = self._settings | sampling.settings(body, config, self.tokenizer, len(ids))
        settings |= scoring | {"max_new_tokens": max(1, new_tokens), "max_length": None, "stop_strings": None}
        seeds = [None if body.seed is None else body.seed + number for number in range(body.n)]
        # Not `submit`, which looks for changes to the model each time the engine leaves idle: here nothing makes any.
        with _blaming(None):
            requests = [self.engine.make_request(ids, seed=seed, **settings) for seed in seeds]
        return [Choice(index, each, body, self.spellings, stops, echo) for index, each in enumerate(requests, first)]
