"""The rows of a `generate` call as requests on the engine, and their tokens as its result, a column at a time."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers as hf

from mixpass.errors import MixpassError, RequestError
from mixpass.hf import transformers_private
from mixpass.runtime.engine import Engine
from mixpass.runtime.intake import build_request, checked_prompt
from mixpass.runtime.request import Lockstep, Request
from mixpass.runtime.settings import FILTERS, SamplingSettings, check_config, has_stateful_processor, is_stock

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
        """The token that follows a finished row. With no end token, transformers lets such a row go on generating."""
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        pad = transformers_private.pad_token_tensor(self.config)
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
        return has_stateful_processor(self.config) or any(type(processor) not in ROW_BLIND for processor in own)


class Rows:
    """Streamers and criteria are shown each column just as in transformers.

    Rows run freely if they can, so that early ones decode while later ones are in prefill, and one that ran past its
    stop is cut back. They go in lockstep if the processors need the whole batch, or to draw as transformers does.
    """

    def __init__(self, call: GenerateCall) -> None:
        self._call, self._engine = call, call.engine
        check_config(call.config, call.engine.vocab_size, call.processor_arguments.get("negative_prompt_ids"))
        shared = self._settings(call.processors, [])
        requests = self._requests = [self._request(row, shared) for row in range(len(call.input_ids))]
        # In lockstep, rows that cannot hold their cache together would be computed again in each step.
        fit = call.engine.fits(requests) or not all(call.engine.fits([request]) for request in requests)
        self.servable = fit or not call.needs_whole_batch
        self._lockstep = None
        if fit and (call.needs_whole_batch or call.config.do_sample):
            self._lockstep = Lockstep(requests, call.input_ids.device)
            for request in requests:
                request.lockstep = self._lockstep
        elif self.servable:
            self._set_free_settings(fit)

        # The stock criteria run anywhere, and on the host they do not synchronize with the device.
        self._sequences = call.input_ids.to("cpu" if all(map(is_stock, call.criteria)) else call.input_ids.device)
        self._unfinished = self._sequences.new_ones(len(requests), dtype=torch.bool)
        self._kept: dict[str, Any] = {"scores": ()} if call.keeps_scores else {}
        self._kept |= {"logits": ()} if call.keeps_logits else {}
        self._column, self._done = 0, False
        self._padded: set[int] = set()  # finished rows

    def decode(self) -> tuple[torch.Tensor, Any, Any]:
        """The sequences, and the scores and logits if the call keeps them."""
        engine, group, streamer = self._engine, self._lockstep, self._call.options["streamer"]
        with engine.one_call():
            try:
                engine.enqueue(self._requests)
                while not self._done:
                    if group:
                        engine.run_until(lambda: bool(group.column_untaken or self._error()))
                    else:
                        for row in self._awaited_rows():
                            engine.run_until(partial(self._settled, self._requests[row]))
                    self._take_column()
            finally:
                for request in self._requests:
                    request.cancel()
                    request.lockstep = None  # The cycle would keep the engine alive.
                self._lockstep = None
        if streamer is not None:
            streamer.end()
        return self._sequences.to(self._call.input_ids.device), self._kept.get("scores"), self._kept.get("logits")

    def _awaited_rows(self) -> list[int]:
        return [row for row in range(len(self._requests)) if self._kept or row not in self._padded]

    def _settled(self, request: Request) -> bool:
        return request.finish_reason is not None or request.new_tokens > self._column

    def _error(self) -> BaseException | None:
        """Why the next column cannot come."""
        for row in self._awaited_rows():
            request = self._requests[row]
            if request.finish_reason and request.new_tokens <= self._column:
                return request.error or MixpassError(f"row {row} ended early: {request.finish_reason}")
        return self._lockstep.error if self._lockstep else None

    def _take_column(self) -> None:
        if error := self._error():
            raise error
        tokens = [self._call.pad_token or 0] * len(self._requests)
        for row in self._awaited_rows():
            tokens[row] = self._requests[row].ids[self._requests[row].prompt_length + self._column]
        for name in self._kept:
            self._kept[name] += (self._stacked([getattr(request, name) for request in self._requests]),)
        column = torch.tensor(tokens, device=self._sequences.device)
        self._sequences = torch.cat([self._sequences, column[:, None]], 1)
        if (streamer := self._call.options["streamer"]) is not None:
            streamer.put(torch.tensor(tokens))
        self._unfinished = self._unfinished & ~self._call.criteria(self._sequences, self._kept.get("scores"))
        going = self._unfinished.tolist()
        if not any(going):
            self._done = True
            return
        finished = [row for row, goes in enumerate(going) if not goes and row not in self._padded]
        for row in finished if self._call.pad_token is not None else ():
            self._pad(row)
        self._column += 1
        if self._lockstep:
            self._lockstep.column_untaken = False

    def _stacked(self, by_row: list[list[torch.Tensor]]) -> torch.Tensor:
        stacked = torch.stack([kept[self._column] for kept in by_row]).to(self._call.input_ids.device)
        for kept, row in zip(by_row, stacked, strict=True):
            kept[self._column] = row  # frees the row's own copy
        return stacked

    def _pad(self, row: int) -> None:
        """transformers feeds a finished row padding. That is needed only if someone sees the row's scores."""
        call, done, kept = self._call, self._requests[row], self._column + 1
        self._padded.add(row)
        runs_on = bool(self._kept) or call.needs_whole_batch
        if runs_on and not 0 <= (call.pad_token or 0) < self._engine.vocab_size:
            raise RequestError(
                f"pad_token_id is {call.pad_token}, so the model cannot score the rows that have finished"
            )
        if self._lockstep:
            done.forced_token, done.matcher = call.pad_token, None
        if not (runs_on and self._lockstep):
            done.cancel()
        if runs_on and not self._lockstep:  # It may have run past its stop, so a new request takes its place.
            padding = self._request(row, replace(done.settings, end_tokens=frozenset(), criteria=()))
            padding.ids, padding.forced_token = done.ids[: done.prompt_length + kept], call.pad_token
            padding.scores, padding.logits = done.scores[:kept], done.logits[:kept]
            padding.drafter, padding.matcher, self._requests[row] = None, None, padding
            self._engine.enqueue([padding])

    def _settings(self, processors: Any, ends: list[Any]) -> SamplingSettings:
        made = SamplingSettings.of(self._call.config, processors, ends)
        return replace(made, keeps_scores=self._call.keeps_scores, keeps_logits=self._call.keeps_logits)

    def _set_free_settings(self, fit: bool) -> None:
        call = self._call
        # Rows that cannot all run at once would otherwise run on to the length limit before any column is checked.
        kinds = (hf.EosTokenCriteria,) if fit else (hf.EosTokenCriteria, hf.StopStringCriteria)
        ends = [each for each in call.criteria if type(each) in kinds and call.pad_token is not None]
        shared, blind = self._settings(call.processors, ends), all(type(each) in ROW_BLIND for each in call.processors)
        for row, request in enumerate(self._requests):
            request.settings = shared if blind else self._settings(_row_processors(call, row), ends)

    def _request(self, row: int, settings: SamplingSettings) -> Request:
        call, options = self._call, self._call.options
        mask, shown = call.prompt_mask[row], call.input_ids[row].cpu()
        prompt = shown[mask].tolist() if call.embeddings is None else call.embeddings[row][mask]
        return build_request(
            call.engine,
            checked_prompt(call.engine, prompt),
            shown.tolist(),
            max(1, int(call.criteria.max_length) - len(shown)),
            call.config,
            settings,
            call.constraints,
            options["tokenizer"],
            {name: options[name] for name in ("assistant_model", "assistant_tokenizer")},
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
