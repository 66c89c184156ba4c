"""The rows of a `generate` call as requests on the engine: running freely, or in lockstep."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf

from mixpass.errors import MixpassError, RequestError
from mixpass.hf import transformers_private
from mixpass.runtime.engine import Engine
from mixpass.runtime.grammar import Matcher, as_bias, make_matcher
from mixpass.runtime.intake import check_prompt
from mixpass.runtime.outcome import invalid_scores
from mixpass.runtime.request import Request
from mixpass.runtime.sampler import choose, draw
from mixpass.runtime.settings import FILTERS, SamplingSettings, check_config
from mixpass.runtime.top_p import quicker

# These processors keep no state and hold nothing about a particular row, so they can be given any rows in any order.
ROW_BLIND = (
    *FILTERS,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.SequenceBiasLogitsProcessor,
    hf.NoBadWordsLogitsProcessor,
    hf.ForcedBOSTokenLogitsProcessor,
    hf.ForcedEOSTokenLogitsProcessor,
    hf.ExponentialDecayLengthPenalty,
    hf.SuppressTokensLogitsProcessor,
    hf.SuppressTokensAtBeginLogitsProcessor,
)


@dataclass(kw_only=True)
class GenerateCall:
    """What transformers prepared for its decoding loop. There is a row for each of `num_return_sequences`."""

    engine: Engine
    input_ids: torch.Tensor
    mask: torch.Tensor | None
    embeddings: torch.Tensor | None
    config: Any
    processors: Any
    criteria: Any
    processor_arguments: dict[str, Any]  # from which transformers built `processors`
    options: dict[str, Any]  # the streamer, the tokenizers and the assistant
    constraints: dict[str, Any] = field(default_factory=dict)  # a schema, a regex or a grammar

    @cached_property
    def prompt_mask(self) -> torch.Tensor:
        shape = (self.input_ids if self.embeddings is None else self.embeddings).shape[:2]
        return torch.ones(shape, dtype=torch.bool) if self.mask is None else self.mask.cpu() != 0

    @cached_property
    def pad_token(self) -> int | None:
        """What follows a finished row. With no end token, transformers lets such a row go on generating."""
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        pad = self.config._pad_token_tensor
        return int(pad) if pads and pad is not None else None

    @property
    def keeps_scores(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_scores)

    @property
    def keeps_logits(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_logits)

    @property
    def needs_whole_batch(self) -> bool:
        own = self.processor_arguments.get("logits_processor") or []
        stateful = self.config.guidance_scale not in (None, 1) or self.config.watermarking_config is not None
        return stateful or any(type(processor) not in ROW_BLIND for processor in own)


class NextTokens(NamedTuple):
    tokens: list[int]
    scores: Any  # [rows, vocabulary] tensors, if the call keeps them
    logits: Any


class RowDecoder(ABC):
    def __init__(self, call: GenerateCall, requests: list[Request]) -> None:
        self.call, self.engine, self.requests = call, call.engine, requests
        self.padded: set[int] = set()  # finished rows

    def start(self) -> None:
        self.engine.enqueue(self.requests)

    def close(self) -> None:
        for request in self.requests:
            request.cancel()

    @abstractmethod
    def next_column(self, sequences: torch.Tensor) -> NextTokens: ...

    @abstractmethod
    def proceed(self, tokens: list[int], going: list[bool]) -> None:
        """Go on from the last column, in which the rows that are not `going` have finished."""

    def _newly_finished(self, going: list[bool]) -> list[int]:
        if self.call.pad_token is None:
            return []
        rows = [row for row, goes in enumerate(going) if not goes and row not in self.padded]
        self.padded.update(rows)
        return rows

    def _wait(self, rows: list[int], ready: Callable[[Request], bool]) -> None:
        """Run the engine until each of these rows is `ready`. Rows mostly get there in order."""

        def settled(request: Request) -> bool:
            return request.finish_reason is not None or ready(request)

        for row in rows:
            request = self.requests[row]
            self.engine.run_until(partial(settled, request))
            if not ready(request):
                raise request.error or MixpassError(f"row {row} ended early: {request.finish_reason}")


class FreeRunningRows(RowDecoder):
    """Each row chooses its own tokens, so early rows decode while later ones are still in prefill."""

    def __init__(self, call: GenerateCall, requests: list[Request]) -> None:
        super().__init__(call, requests)
        self.column = 0
        self.keeps = call.keeps_scores or call.keeps_logits
        ends = [each for each in call.criteria if type(each) is hf.EosTokenCriteria]
        # Rows that cannot all run at once would otherwise run on to the length limit before any column is checked.
        if not self.engine.fits(requests):
            ends += [each for each in call.criteria if type(each) is hf.StopStringCriteria]

        def settings(processors: Any) -> SamplingSettings:
            made = SamplingSettings.of(call.config, processors, ends if call.pad_token is not None else [])
            return replace(made, keeps_scores=call.keeps_scores, keeps_logits=call.keeps_logits)

        shared = settings(call.processors)
        blind = all(type(processor) in ROW_BLIND for processor in call.processors)
        for row, request in enumerate(requests):
            request.settings = shared if blind else settings(_row_processors(call, row))

    def next_column(self, sequences: torch.Tensor) -> NextTokens:
        call, column = self.call, self.column
        rows = [row for row in range(len(self.requests)) if self.keeps or row not in self.padded]
        self._wait(rows, lambda request: request.new_tokens > column)
        tokens = [call.pad_token or 0] * len(self.requests)
        for row in rows:
            tokens[row] = self.requests[row].ids[self.requests[row].prompt_length + column]
        scores = self._gather([request.scores for request in self.requests]) if call.keeps_scores else None
        logits = self._gather([request.logits for request in self.requests]) if call.keeps_logits else None
        return NextTokens(tokens, scores, logits)

    def proceed(self, tokens: list[int], going: list[bool]) -> None:
        self.column += 1
        for row in self._newly_finished(going):
            self.requests[row].cancel()
            if self.keeps:
                self.requests[row] = self._padding_after(self.requests[row])
                self.engine.enqueue([self.requests[row]])

    def _gather(self, by_row: list[list[torch.Tensor]]) -> torch.Tensor:
        stacked = torch.stack([kept[self.column] for kept in by_row]).to(self.call.input_ids.device)
        for kept, row in zip(by_row, stacked, strict=True):
            kept[self.column] = row  # frees the row's own copy
        return stacked

    def _padding_after(self, done: Request) -> Request:
        """transformers reports scores for a finished row too, feeding it padding."""
        assert done.settings is not None
        return Request(
            engine=self.engine,
            ids=done.ids[: done.prompt_length + self.column],
            prompt_length=done.prompt_length,
            max_length=done.max_length,
            settings=replace(done.settings, end_tokens=frozenset(), criteria=()),
            shown_prompt=done.shown_prompt,
            embeddings=done.embeddings,
            forced_token=_fed_padding(self.call),
            scores=done.scores[: self.column],
            logits=done.logits[: self.column],
        )


class LockstepRows(RowDecoder):
    """After the chunked prefill the rows advance together, and one call of the processors sees them all."""

    def __init__(self, call: GenerateCall, requests: list[Request]) -> None:
        super().__init__(call, requests)
        self.runs_padding = call.keeps_scores or call.keeps_logits or call.needs_whole_batch
        self.processors = type(call.processors)(map(quicker, call.processors))

    def next_column(self, sequences: torch.Tensor) -> NextTokens:
        call, device = self.call, self.call.input_ids.device
        rows = [row for row in range(len(self.requests)) if self.runs_padding or row not in self.padded]
        self._wait(rows, lambda request: request.next_logits() is not None)
        # A finished row must still consume its random numbers. Its token is unused, so any row's logits will do.
        held = {row: self.requests[row].held_logits[len(self.requests[row].ids)] for row in rows}
        logits = torch.stack([held.get(row, held[rows[0]]) for row in range(len(self.requests))]).to(device)
        matchers = {
            row: each.matcher for row, each in enumerate(self.requests) if each.matcher and row not in self.padded
        }
        scores = self.processors(sequences.to(device), self._masked(logits, matchers))
        chosen = draw(scores.softmax(-1)) if call.config.do_sample else choose(scores)
        tokens = self.engine.ranks.share("a draw", chosen.tolist())[0]
        if any(token < 0 and row not in self.padded for row, token in enumerate(tokens)):
            raise invalid_scores()
        for row, matcher in matchers.items():
            matcher.check([*self.requests[row].tokens, tokens[row]])
        pad = call.pad_token or 0
        return NextTokens([pad if row in self.padded else token for row, token in enumerate(tokens)], scores, logits)

    def proceed(self, tokens: list[int], going: list[bool]) -> None:
        for row in self._newly_finished(going):
            if self.runs_padding:
                _fed_padding(self.call)
            else:
                self.requests[row].cancel()
        for request, token in zip(self.requests, tokens, strict=True):
            if request.finish_reason is None:
                self.engine.feed(request, token)

    def _masked(self, logits: torch.Tensor, matchers: dict[int, Matcher]) -> torch.Tensor:
        if not matchers:
            return logits
        words = torch.from_numpy(np.stack([each.mask(self.requests[row].tokens) for row, each in matchers.items()]))
        rows = torch.tensor(list(matchers), device=logits.device)
        return logits.index_add(0, rows, as_bias(words.to(logits.device), logits.shape[1]))


def start_rows(call: GenerateCall) -> RowDecoder | None:
    """None if the rows must advance together but cannot hold their cache together: each step would recompute them."""
    check_config(call.config, call.engine.vocab_size)
    requests = [_request(call, row) for row in range(len(call.input_ids))]
    together = call.engine.fits(requests) or not all(call.engine.fits([request]) for request in requests)
    if call.needs_whole_batch:
        return LockstepRows(call, requests) if together else None
    # In lockstep a batch takes its random numbers just as transformers' does.
    return (LockstepRows if call.config.do_sample and together else FreeRunningRows)(call, requests)


def _request(call: GenerateCall, row: int) -> Request:
    mask, shown = call.prompt_mask[row], call.input_ids[row].cpu()
    embeddings = None if call.embeddings is None else call.embeddings[row][mask]
    seen = shown[mask].tolist() if embeddings is None else []
    prompt = seen if embeddings is None else [0] * len(embeddings)
    check_prompt(call.engine, prompt, embeddings)
    max_length = len(prompt) + max(1, int(call.criteria.max_length) - len(shown))
    drafter = call.engine.drafter(
        call.config,
        prompt,
        max_length,
        assistant_model=call.options["assistant_model"],
        target_tokenizer=call.options["tokenizer"],
        assistant_tokenizer=call.options["assistant_tokenizer"],
    )
    return Request(
        engine=call.engine,
        ids=prompt,
        prompt_length=len(prompt),
        max_length=max_length,
        settings=None,
        shown_prompt=shown.tolist(),
        embeddings=embeddings,
        drafter=drafter,
        matcher=make_matcher(call.constraints, call.options["tokenizer"], call.engine.vocab_size, call.config, seen),
    )


def _row_processors(call: GenerateCall, row: int) -> Any:
    """The processors that transformers builds for this row as a batch of one."""
    arguments = dict(call.processor_arguments)
    prompt = row // call.config.num_return_sequences
    config = copy.copy(call.config)
    config.num_return_sequences = 1
    if (allowed := arguments["prefix_allowed_tokens_fn"]) is not None:
        arguments["prefix_allowed_tokens_fn"] = lambda _, ids: allowed(prompt, ids)
    arguments["encoder_input_ids"] = arguments["encoder_input_ids"][prompt : prompt + 1]
    arguments["model_kwargs"] = {"attention_mask": None if call.mask is None else call.mask[row : row + 1]}
    model = call.engine.model
    return transformers_private.get_logits_processor(
        model, **arguments | {"generation_config": config, "device": call.engine.device}
    )


def _fed_padding(call: GenerateCall) -> int:
    if call.pad_token is None or not 0 <= call.pad_token < call.engine.vocab_size:
        raise RequestError(f"pad_token_id is {call.pad_token}, so the model cannot score the rows that have finished")
    return call.pad_token
