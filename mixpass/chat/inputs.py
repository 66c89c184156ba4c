"""From a chat's or a completion's parameters to its choices, each with a checked request that is not yet queued."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mixpass.chat import sampling
from mixpass.chat.choice import Choice, Echo
from mixpass.chat.params import (
    ChatParams,
    CompletionParams,
    FieldError,
    Params,
    RolloutParams,
    blaming,
    check_size,
    listed,
)
from mixpass.chat.reader import ReplyFormat
from mixpass.chat.template import chat_ids, chat_template
from mixpass.chat.text import Transcript, with_markers
from mixpass.chat.tools import AnswerSpec, format_grammar
from mixpass.chat.unsupported import log_no_effect
from mixpass.hf.model import context_length
from mixpass.hf.spellings import Spellings
from mixpass.hf.tool_formats import Override, tool_format
from mixpass.runtime.engine import Engine
from mixpass.runtime.settings import SEED_BITS, check_ids

COMPLETION_TOKENS = 16  # OpenAI's default
ENGINE_SETTINGS = {"cache_salt", "logprobs_mode", "return_routed_experts"}  # The engine has the same names.
TOO_LONG = "context_length_exceeded"
# Each of these is a sum over a call's sequences.
MOST_PROMPT_TOKENS, MOST_REPORTED_LOGPROBS, MOST_NAMED_IDS, MOST_GRAMMAR = 2**23, 2**21, 2**19, 2**22
MOST_ROUTED_TOKENS = 2**19
LONGEST_TOKENIZED = 2**20  # characters, unless the context is so long that it needs more


class _Prompt(NamedTuple):
    ids: list[int]
    new_tokens: int
    echo: Echo | None = None


@dataclass(eq=False)
class InputProcessor:
    """Any thread may call it, while the engine steps."""

    engine: Engine
    tokenizer: Any
    settings: dict[str, Any] = field(default_factory=dict)  # for every request
    tool_call_parser: Override = None
    splits_reasoning: bool = False

    def __post_init__(self) -> None:
        engine, self.spellings = self.engine, Spellings(self.tokenizer)
        context, cache = context_length(engine.model), engine.stats.total_pages * engine.options.page_size
        self.context = min(context, cache)
        # LiteLLM and others know an overflow by these words.
        self._limit = f"This model's maximum context length is {self.context} tokens"
        if self.context != context:
            self._limit += " (the size of the cache, which --max-cache-tokens sets)"

    def completion(self, params: CompletionParams) -> list[Choice]:
        if params.max_tokens == 0 and not params.echo:
            raise FieldError("it must be at least 1, unless echo is set", "max_tokens")
        prompts, tokens = [], 0
        for number, prompt in enumerate(params.prompt):
            param = f"prompt[{number}]" if len(params.prompt) > 1 else "prompt"
            ids, echo = self._completion_prompt(params, prompt, param)
            new_tokens = self._new_tokens(ids, param, params.max_tokens, COMPLETION_TOKENS)
            prompts.append(_Prompt(ids, new_tokens, echo))
            check_size((tokens := tokens + len(ids)) * params.n, MOST_PROMPT_TOKENS, "its tokens times n", "prompt")
        return self._choices(params, prompts, params.logprobs, format_grammar(params))

    def chat(self, params: ChatParams, splits_reasoning: bool = False, least_tokens: int = 1) -> list[Choice]:
        limit = "max_tokens" if params.max_completion_tokens is None else "max_completion_tokens"
        if params.max_tokens not in (None, asked := getattr(params, limit)):
            raise FieldError("it differs from max_completion_tokens: give one of them", "max_tokens")
        if asked is not None and asked < least_tokens:
            raise FieldError(f"it must be at least {least_tokens}", limit)
        if params.top_logprobs and not params.logprobs:
            raise FieldError("it needs logprobs to be true", "top_logprobs")
        calling = tool_format(self.tokenizer, chat_template(params, self.tokenizer), self.tool_call_parser)
        spec = AnswerSpec(params, self.tokenizer, calling)
        ids = chat_ids(params, self.tokenizer, calling, partial(self._check_length, param="messages"))
        logprobs = params.top_logprobs if params.logprobs else None
        most = self.context if logprobs is None else MOST_REPORTED_LOGPROBS // (params.n * (logprobs + 1))
        prompt = _Prompt(ids, self._new_tokens(ids, "messages", asked, most))
        check_size(len(ids) * params.n, MOST_PROMPT_TOKENS, "their tokens times n", "messages")
        splits = splits_reasoning or self.splits_reasoning or params.tools or spec.grammar
        reply_format = spec.reply_format(ids) if splits else None
        return self._choices(params, [prompt], logprobs, spec.grammar, spec.param, reply_format)

    def tokenize(self, source: str | ChatParams, add_special_tokens: bool = True) -> list[int]:
        """A text may be longer than the context here, since a client asks in order to find that out."""

        def check(text: str) -> None:
            most = max(LONGEST_TOKENIZED, 8 * self.context)
            check_size(len(text), most, "the number of characters", "prompt" if isinstance(source, str) else "messages")

        if not isinstance(source, str):
            return chat_ids(source, self.tokenizer, self.tool_call_parser, check)
        check(source)
        return list(self.tokenizer(source, add_special_tokens=add_special_tokens, verbose=False).input_ids)

    def template_settings(self, params: ChatParams, hints: dict[str, Any]) -> dict[str, Any]:
        """The chat's own settings of the template, and each of the hints that a trial shows the template to take."""
        settings = params.chat_template_kwargs
        for name, hint in hints.items():
            trial = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": {name: hint} | settings}
            try:
                self.tokenize(ChatParams.of(trial | {"tools": [tool.as_given() for tool in params.tools[:1]]}))
                settings = {name: hint} | settings
            except FieldError:
                log_no_effect("chat template setting", f"{name}={hint}")
        return settings

    def detokenize(self, ids: list[int]) -> str:
        self._check_ids(ids, "tokens")
        return self._spelled(ids).text

    def _completion_prompt(self, params: CompletionParams, prompt: Any, param: str) -> tuple[list[int], Echo | None]:
        if isinstance(prompt, list):
            self._check_ids(prompt, param)
            return prompt, self._spelled(prompt) if params.echo else None
        self._check_length(prompt, param)
        spans = params.echo and self.tokenizer.is_fast  # a tokenizer written in Python gives none
        encoded = self.tokenizer(
            prompt, add_special_tokens=params.add_special_tokens, return_offsets_mapping=spans, verbose=False
        )
        if not spans:
            return encoded.input_ids, self._matched(prompt, encoded.input_ids) if params.echo else None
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

    def _check_length(self, text: str, param: str) -> None:
        """Refuses a text far beyond the context by its start alone: tokenizing all of it could take gigabytes."""
        opening = 16 * self.context
        while opening < len(text):
            if len(self.tokenizer(text[:opening], verbose=False).input_ids) > 2 * self.context:
                raise FieldError(f"{self._limit}, and the prompt has over twice that", param, code=TOO_LONG)
            opening *= 2

    def _check_ids(self, ids: list[int], param: str) -> None:
        with blaming(param):
            check_ids(ids, self.engine.vocab_size, "it")

    def _new_tokens(self, ids: list[int], param: str, asked: int | None, default: int) -> int:
        """An answer ends at the context, whatever was asked: agents always send a large limit."""
        if not ids:
            raise FieldError("it is empty", param)
        self._check_ids(ids, param)
        if (room := self.context - len(ids)) < (0 if asked == 0 else 1):
            raise FieldError(f"{self._limit}, and the prompt has {len(ids)}", param, code=TOO_LONG)
        return min(default if asked is None else asked, room)

    def _choices(
        self,
        params: RolloutParams,
        prompts: list[_Prompt],
        logprobs: int | None,
        grammar: str | None,
        grammar_param: str = "response_format",
        reply_format: ReplyFormat | None = None,
    ) -> list[Choice]:
        self._check_call(params, prompts, logprobs)
        check_size(
            len(grammar or "") * len(prompts) * params.n, MOST_GRAMMAR, "its length times the sequences", grammar_param
        )
        config, (stops, skipped) = self.engine.model.generation_config, self._stops(params, reply_format)
        seeds = [None if params.seed is None else params.seed + number for number in range(params.n)]
        choices: list[Choice] = []
        for ids, new_tokens, echo in prompts:
            settings = self.settings | sampling.settings(params, config, self.tokenizer, len(ids))
            settings |= {"logprobs": logprobs, "prompt_logprobs": logprobs if echo else None}
            settings |= params.model_dump(include=ENGINE_SETTINGS, exclude_defaults=True)
            settings |= {"max_new_tokens": max(1, new_tokens), "max_length": None, "stop_strings": None}
            settings |= {"grammar": grammar, "tokenizer": self.tokenizer} if grammar else {}
            for seed in seeds:
                # Not `submit`, which looks for changes to the model each time the engine leaves idle.
                with blaming(grammar_param if grammar else None):
                    request = self.engine.make_request(ids, seed=seed, **settings)
                choice = Choice(
                    len(choices),
                    request,
                    params,
                    self.spellings,
                    stops,
                    echo,
                    skipped=skipped,
                    reply_format=reply_format,
                )
                choices.append(choice)
        return choices

    def _check_call(self, params: RolloutParams, prompts: list[_Prompt], logprobs: int | None) -> None:
        if params.min_tokens > (least := min(prompt.new_tokens for prompt in prompts)):
            raise FieldError(f"it is more than the {least} tokens that the answer may have", "min_tokens")
        check_size((abs(params.seed or 0) + params.n).bit_length(), SEED_BITS, "the number of its bits", "seed")
        for param in ("logit_bias", "stop_token_ids"):
            self._check_ids(ids := list(getattr(params, param)), param)
            check_size(len(ids) * len(prompts) * params.n, MOST_NAMED_IDS, "its length times the sequences", param)
        if params.return_routed_experts:
            tokens = params.n * sum(len(prompt.ids) + prompt.new_tokens for prompt in prompts)
            check_size(tokens, MOST_ROUTED_TOKENS, "the number of tokens that it covers", "return_routed_experts")
        if logprobs is not None:
            tokens = params.n * sum(new_tokens + (len(ids) if echo else 0) for ids, new_tokens, echo in prompts)
            what = f"the product of {tokens:,} tokens and {logprobs + 1} log-probabilities for each"
            check_size(tokens * (logprobs + 1), MOST_REPORTED_LOGPROBS, what, "logprobs")

    def _stops(self, params: Params, reply_format: ReplyFormat | None) -> tuple[list[str], dict[int, str]]:
        """The stop strings, and the special tokens to leave out of the text, each with its marker if it has one."""
        # The engine would leave the model's own stop strings in the text.
        stops = [*params.stop, *listed(self.engine.model.generation_config.stop_strings or [])]
        if not params.skip_special_tokens:
            return stops, {}
        skipped = self.spellings.special - (
            self.spellings.special_within(reply_format.markup).keys() if reply_format else set()
        )
        named = self.spellings.special_within("\0".join(stops)) if stops else {}
        stops, markers = with_markers(stops, {token: named[token] for token in named.keys() & skipped})
        return stops, dict.fromkeys(skipped, "") | markers
