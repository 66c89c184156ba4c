"""From a call's body to its choices, each with a checked request that is not yet queued."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mixpass.hf.model import context_length
from mixpass.hf.spellings import Spellings
from mixpass.hf.tool_formats import ToolFormat, tool_format
from mixpass.runtime.engine import Engine
from mixpass.runtime.settings import SEED_BITS, check_ids
from mixpass.serving import sampling
from mixpass.serving.chats import chat_template, template_arguments
from mixpass.serving.choice import Choice, Echo
from mixpass.serving.protocol import ApiError, Body, ChatBody, CompletionBody, TokenizeBody, check_size, listed
from mixpass.serving.reader import ReplyFormat
from mixpass.serving.text import Transcript, with_markers
from mixpass.serving.tools import Answering, blaming, format_grammar

COMPLETION_TOKENS = 16  # OpenAI's default
TOO_LONG = "context_length_exceeded"
# Each of these is a sum over a call's sequences.
MOST_PROMPT_TOKENS, MOST_REPORTED_LOGPROBS, MOST_NAMED_IDS, MOST_GRAMMAR = 2**23, 2**21, 2**19, 2**22
LONGEST_TOKENIZED = 2**20  # characters, unless the context is so long that it needs more


class _Prompt(NamedTuple):
    ids: list[int]
    new_tokens: int
    echo: Echo | None = None


class Prompts:
    """Any thread may call it, while the engine steps."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        settings: dict[str, Any] | None = None,
        past_context: bool = False,
        *,
        tool_call_parser: ToolFormat | dict[str, Any] | None = None,
        splits_reasoning: bool = False,
    ) -> None:
        """`settings` go to every request. With `past_context`, only the cache limits a sequence's length."""
        self._settings, self._tool_call_parser, self._splits_reasoning = (
            settings or {},
            tool_call_parser,
            splits_reasoning,
        )
        self.engine, self.tokenizer, self.spellings = engine, tokenizer, Spellings(tokenizer)
        context, cache = context_length(engine.model), engine.stats.total_pages * engine.options.page_size
        self.context = cache if past_context else min(context, cache)
        # LiteLLM and others know an overflow by these words.
        self._limit = f"This model's maximum context length is {self.context} tokens"
        if self.context != context:
            self._limit += " (the size of the cache, which --max-cache-tokens sets)"

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("it must be at least 1, unless echo is set", "max_tokens")
        prompts, tokens = [], 0
        for number, prompt in enumerate(body.prompt):
            param = f"prompt[{number}]" if len(body.prompt) > 1 else "prompt"
            ids, echo = self._completion_prompt(body, prompt, param)
            new_tokens = self._new_tokens(ids, param, body.max_tokens, "max_tokens", COMPLETION_TOKENS)
            prompts.append(_Prompt(ids, new_tokens, echo))
            check_size((tokens := tokens + len(ids)) * body.n, MOST_PROMPT_TOKENS, "its tokens times n", "prompt")
        return self._choices(body, prompts, body.logprobs, format_grammar(body))

    def chat(self, body: ChatBody, splits_reasoning: bool = False) -> list[Choice]:
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if body.max_tokens not in (None, asked := getattr(body, limit)):
            raise ApiError("it differs from max_completion_tokens: give one of them", "max_tokens")
        if asked == 0:
            raise ApiError("it must be at least 1", limit)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("it needs logprobs to be true", "top_logprobs")
        calling = self._tool_format(body)
        answering, ids = Answering(body, self.tokenizer, calling), self._chat_prompt(body, calling)
        logprobs = body.top_logprobs if body.logprobs else None
        most = self.context if logprobs is None else MOST_REPORTED_LOGPROBS // (body.n * (logprobs + 1))
        prompt = _Prompt(ids, self._new_tokens(ids, "messages", asked, limit, most))
        check_size(len(ids) * body.n, MOST_PROMPT_TOKENS, "their tokens times n", "messages")
        splits = splits_reasoning or self._splits_reasoning or body.tools or answering.grammar
        shape = answering.reply_format(ids) if splits else None
        return self._choices(body, [prompt], logprobs, answering.grammar, answering.param, shape)

    def tokenize(self, body: TokenizeBody) -> list[int]:
        """A text may be longer than the context here, since a client asks in order to find that out."""
        if (body.prompt is None) == (not body.messages):
            raise ApiError("give either it or messages", "prompt")
        if body.prompt is None:
            if body.add_special_tokens:
                raise ApiError("a chat has the special tokens that its template writes", "add_special_tokens")
            return self._chat_prompt(body, self._tool_format(body), self._check_characters)
        self._check_characters(body.prompt, "prompt")
        special = body.add_special_tokens is not False
        return list(self.tokenizer(body.prompt, add_special_tokens=special, verbose=False).input_ids)

    def detokenize(self, ids: list[int]) -> str:
        self._check_ids(ids, "tokens")
        return self._spelled(ids).text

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

    def _tool_format(self, body: ChatBody) -> ToolFormat:
        return tool_format(self.tokenizer, chat_template(body, self.tokenizer), self._tool_call_parser)

    def _chat_prompt(
        self, body: ChatBody, calling: ToolFormat, check_length: Callable[[str, str], None] | None = None
    ) -> list[int]:
        apply = partial(self.tokenizer.apply_chat_template, **template_arguments(body, self.tokenizer, calling))
        with blaming("messages", Exception):  # a template raises what it likes
            text = apply(tokenize=False)
            text.encode()  # a template's settings may hold half of a surrogate pair
        (check_length or self._check_opening)(text, "messages")
        with blaming("messages", Exception):
            # Not the ids of `text`: a tokenizer may ask that special tokens which a message spells out stay text.
            return list(apply(tokenize=True, return_dict=False, tokenizer_kwargs={"verbose": False}))

    def _check_characters(self, text: str, param: str) -> None:
        check_size(len(text), max(LONGEST_TOKENIZED, 8 * self.context), "the number of characters", param)

    def _check_opening(self, text: str, param: str) -> None:
        """A text far beyond the context is refused by its opening: all of it could take gigabytes to tokenise."""
        opening = 16 * self.context
        while opening < len(text):
            if len(self.tokenizer(text[:opening], verbose=False).input_ids) > 2 * self.context:
                raise ApiError(f"{self._limit}, and the prompt has over twice that", param, code=TOO_LONG)
            opening *= 2

    def _check_ids(self, ids: list[int], param: str) -> None:
        with blaming(param):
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
        prompts: list[_Prompt],
        logprobs: int | None,
        grammar: str | None,
        grammar_param: str = "response_format",
        shape: ReplyFormat | None = None,
    ) -> list[Choice]:
        self._check_call(body, prompts, logprobs)
        check_size(
            len(grammar or "") * len(prompts) * body.n, MOST_GRAMMAR, "its length times the sequences", grammar_param
        )
        config, (stops, skipped) = self.engine.model.generation_config, self._stops(body, shape)
        seeds = [None if body.seed is None else body.seed + number for number in range(body.n)]
        choices: list[Choice] = []
        for ids, new_tokens, echo in prompts:
            settings = self._settings | sampling.settings(body, config, self.tokenizer, len(ids))
            settings |= {"logprobs": logprobs, "prompt_logprobs": logprobs if echo else None}
            settings |= {"max_new_tokens": max(1, new_tokens), "max_length": None, "stop_strings": None}
            settings |= {"grammar": grammar, "tokenizer": self.tokenizer} if grammar else {}
            for seed in seeds:
                # Not `submit`, which looks for changes to the model each time the engine leaves idle.
                with blaming(grammar_param if grammar else None):
                    request = self.engine.make_request(ids, seed=seed, **settings)
                choice = Choice(
                    len(choices), request, body, self.spellings, stops, echo, skipped=skipped, reply_format=shape
                )
                choices.append(choice)
        return choices

    def _check_call(self, body: Body, prompts: list[_Prompt], logprobs: int | None) -> None:
        if body.min_tokens > (least := min(prompt.new_tokens for prompt in prompts)):
            raise ApiError(f"it is more than the {least} tokens that the answer may have", "min_tokens")
        check_size((abs(body.seed or 0) + body.n).bit_length(), SEED_BITS, "the number of its bits", "seed")
        for param in ("logit_bias", "stop_token_ids"):
            self._check_ids(ids := list(getattr(body, param)), param)
            check_size(len(ids) * len(prompts) * body.n, MOST_NAMED_IDS, "its length times the sequences", param)
        if logprobs is not None:
            tokens = body.n * sum(new_tokens + (len(ids) if echo else 0) for ids, new_tokens, echo in prompts)
            what = f"the product of {tokens:,} tokens and {logprobs + 1} log-probabilities for each"
            check_size(tokens * (logprobs + 1), MOST_REPORTED_LOGPROBS, what, "logprobs")

    def _stops(self, body: Body, shape: ReplyFormat | None) -> tuple[list[str], dict[int, str]]:
        """Also the tokens that have no text, with the markers of those that the stop strings name."""
        # The engine would leave the model's own stop strings in the text.
        stops = [*body.stop, *listed(self.engine.model.generation_config.stop_strings or [])]
        if not body.skip_special_tokens:
            return stops, {}
        skipped = self.spellings.special - (self.spellings.special_within(shape.markup).keys() if shape else set())
        named = self.spellings.special_within("\0".join(stops)) if stops else {}
        stops, markers = with_markers(stops, {token: named[token] for token in named.keys() & skipped})
        return stops, dict.fromkeys(skipped, "") | markers
