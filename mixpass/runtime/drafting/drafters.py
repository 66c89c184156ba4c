"""Each request's source of drafts."""

import copy
from functools import cached_property
from itertools import compress, islice, repeat
from typing import Any

import torch

from mixpass.errors import ConfigError, RequestError, UnsupportedModelError, warn_caller
from mixpass.hf import adapters, transformers_private
from mixpass.hf.model import model_device
from mixpass.runtime.drafting.cost import StepCost
from mixpass.runtime.drafting.draft_model import DraftModel, Order, Shadow
from mixpass.runtime.drafting.lengths import AcceptanceRate, Offer
from mixpass.runtime.drafting.lookup import LONGEST_SEARCH, PromptLookup
from mixpass.runtime.execution.runner import Runner
from mixpass.scheduling.job import Job

KEPT_ASSISTANTS = 4
MTP_PRIOR = 0.85  # the acceptance rate that DeepSeek reports for V3's prediction layer
MTP_FADE = 0.99  # of the weight of past drafts, with each step that has none
# transformers tells the user that a filter "may be ignored" unless greedy search has it at its default.
GREEDY = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None, "typical_p": 1.0}


class Drafter:
    """One request's source of at most `width` drafts a step."""

    reads_hidden_states = False

    def __init__(self, width: int) -> None:
        self.width = width

    def observe(self, start: int, hidden_states: torch.Tensor) -> None:
        """Take the model's last hidden states from position `start` on, if `reads_hidden_states`."""

    def skippable(self, request: Job) -> int:
        """How many of the request's leading tokens the model need not compute for the drafter's sake."""
        return len(request.ids)

    def offer(self, ids: list[int], room: int) -> Offer | None:
        """Its next drafts' chances, for `draft_lengths`. An assistant has none: it follows transformers' schedule."""
        return None

    def propose(self, ids: list[int], most: int) -> list[int]:
        """Not for a `ModelDrafter`, whose model drafts for all requests at once."""
        raise NotImplementedError


class LookupDrafter(Drafter):
    def __init__(self, lookup: PromptLookup, width: int) -> None:
        super().__init__(width)
        self.lookup = lookup

    def offer(self, ids: list[int], room: int) -> Offer:
        return Offer(len(ids), islice(self.lookup.rates(ids), min(room, self.width)))

    def propose(self, ids: list[int], most: int) -> list[int]:
        return self.lookup.drafts(ids, most)


class UncompiledDrafter(Drafter):
    """transformers' candidate generator, for an assistant that cannot be compiled."""

    def __init__(self, candidates: Any, device: torch.device) -> None:
        super().__init__(int(candidates.num_assistant_tokens))
        self.candidates, self.device = candidates, device
        self.last: list[int] = []
        self.last_start = 0

    def propose(self, ids: list[int], most: int) -> list[int]:
        known = torch.tensor([ids], device=self.device)
        if self.last:
            matches = sum(guess == token for guess, token in zip(self.last, ids[self.last_start : -1], strict=False))
            self.candidates.update_candidate_strategy(known, torch.empty(1, len(self.last) + 1, 0), matches)
        self.last, self.last_start = self.candidates.get_candidates(known)[0][0, len(ids) :].tolist(), len(ids)
        return self.last[:most]


class ModelDrafter(Drafter):
    """A request's place on a draft model. If it `adapts`, it drafts more after a full match and less after a miss."""

    def __init__(self, model: DraftModel, shadow: Shadow, width: int, adapts: bool = False) -> None:
        super().__init__(width)
        self.model, self.shadow, self.adapts = model, shadow, adapts
        self.last_start = 0

    def order(self, request: Job, most: int) -> Order:
        if most:
            if self.adapts and (last := self.shadow.drafts):
                matched = request.ids[self.last_start : -1] == last
                self.width = self.width + 2 if matched else max(1, self.width - 1)
            self.last_start, self.shadow.drafts = len(request.ids), ()
        drafts = min(most, self.width)
        return Order(self.shadow, request.ids, request.prefix_salt, request.computed, request.state_slot, drafts)


class MtpDrafter(ModelDrafter):
    """The checkpoint's multi-token prediction layer, which continues from the model's hidden states."""

    reads_hidden_states = True

    def __init__(self, model: DraftModel, shadow: Shadow, width: int) -> None:
        super().__init__(model, shadow, width)
        self.rate = AcceptanceRate(MTP_PRIOR)

    def offer(self, ids: list[int], room: int) -> Offer:
        if not self.shadow.drafts:  # Only drafts that were sent can be scored, so a low rate must wear off.
            self.rate.fade(MTP_FADE)
        for guess, token in zip(self.shadow.drafts, ids[self.last_start :], strict=False):
            self.rate.record(guess == token)
            if guess != token:
                break
        self.shadow.drafts = ()
        return Offer(len(ids), repeat(self.rate.value, min(room, self.width)), self.model.cost)

    def observe(self, start: int, hidden_states: torch.Tensor) -> None:
        shadow = self.shadow
        if 0 < (unread := start - shadow.hidden_start) <= len(shadow.hidden_states):
            shadow.hidden_states = torch.cat([shadow.hidden_states[:unread], hidden_states])
        else:
            shadow.hidden_states, shadow.hidden_start = hidden_states.clone(), start

    def skippable(self, request: Job) -> int:
        return self.model.cached_tokens(self.shadow, request)


def _whole_number(name: str, count: Any) -> int:
    if not isinstance(count, int) or count < 1:
        raise RequestError(f"{name} must be a whole number above 0, not {count!r}")
    return int(count)


class Drafters:
    """Makes each request's drafter, and keeps the draft models between requests."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.model = runner, runner.model
        self.mtp: DraftModel | None = None
        self._assistants: dict[Any, DraftModel | None] = {}  # the least recently used first
        self._made_for: tuple[Any, ...] = ()

    @property
    def used(self) -> bool:
        """Whether any request has asked for drafts."""
        return bool(self._made_for)

    @cached_property
    def cost(self) -> StepCost:
        return StepCost.of(self._runner)

    @property
    def models(self) -> list[DraftModel]:
        return [model for model in (self.mtp, *self._assistants.values()) if model]

    def release(self) -> None:
        for model in self.models:
            model.runner.release()
            model.forget()
        self._assistants = {}

    def make(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None:
        """`assistant` is `assistant_model`, `target_tokenizer` and `assistant_tokenizer`."""
        lookup, use_mtp = config.prompt_lookup_num_tokens, getattr(config, "use_mtp", None)
        given = lookup is not None, use_mtp, assistant["assistant_model"] is not None
        asked = list(compress(("prompt_lookup_num_tokens", "use_mtp", "assistant_model"), given))
        if not asked:
            return None
        runner = self._runner  # The draft models outlast other changes, such as a switch of adapters.
        if (outline := (runner.vocab_size, runner.device, runner.program.logits_dtype)) != self._made_for:
            self.mtp, self._assistants, self._made_for = None, {}, outline
            vars(self).pop("cost", None)
        if asked[1:]:
            warn_caller(f"A request has one source of drafts. It uses {asked[0]}, and not {' or '.join(asked[1:])}.")
        if lookup is not None:
            longest = _whole_number("max_matching_ngram_size", config.max_matching_ngram_size or LONGEST_SEARCH)
            return LookupDrafter(PromptLookup(prompt, longest), _whole_number("prompt_lookup_num_tokens", lookup))
        config = copy.deepcopy(config)
        # The likeliest guess is the best one, and the request's own processors and criteria judge it.
        vars(config).update(GREEDY, num_return_sequences=1, stop_strings=None, max_length=max_length)
        vars(config).update(guidance_scale=None, watermarking_config=None)
        ids = torch.tensor([prompt], device=model_device(self.model))
        if use_mtp:
            width = (getattr(self.model.config, "num_mtp_layers", None) or 1) if use_mtp is True else use_mtp
            width, layer = _whole_number("use_mtp", width), self._prediction_layer()
            return MtpDrafter(layer, self._shadow(config, ids, layer), width)
        if assistant["assistant_tokenizer"] is None and (model := self._compiled(assistant["assistant_model"])):
            return self._assisted(config, ids, model)
        inputs = {"input_ids": ids, "inputs_tensor": ids, "model_kwargs": {"use_cache": True}}
        candidates = transformers_private.get_candidate_generator(
            self.model, generation_config=config, logits_processor=None, **inputs, **assistant
        )
        return UncompiledDrafter(candidates, ids.device)

    def _shadow(self, config: Any, ids: torch.Tensor, model: DraftModel) -> Shadow:
        length, device = ids.shape[1], model.runner.device
        processors = transformers_private.get_logits_processor(
            self.model, config, input_ids_seq_length=length, encoder_input_ids=ids.to(device), device=device
        )
        return Shadow(ids=[], max_length=config.max_length, prompt_length=length, processors=processors)

    def _assisted(self, config: Any, ids: torch.Tensor, model: DraftModel) -> Drafter:
        assistant = model.runner.model
        own, usual = (transformers_private.prepare_generation_config(each, None)[0] for each in (assistant, self.model))

        def setting(name: str) -> Any:
            """The call's, or else the assistant's own."""
            return getattr(own if getattr(config, name) == getattr(usual, name) else config, name)

        shadow = self._shadow(config, ids, model)
        shadow.least_confidence = float(setting("assistant_confidence_threshold") or 0)
        width = _whole_number("num_assistant_tokens", setting("num_assistant_tokens"))
        return ModelDrafter(model, shadow, width, adapts=setting("num_assistant_tokens_schedule") != "constant")

    def _prediction_layer(self) -> DraftModel:
        from mixpass.hf.loading.prediction_layer import load_prediction_layer  # It brings all the loading machinery.

        if self.mtp is None:
            try:
                layer = load_prediction_layer(self.model, self._runner.options.backend)
                self.mtp = DraftModel(layer, self._runner, self.model.get_input_embeddings())
            except Exception as error:
                raise RequestError(f"use_mtp cannot load a prediction layer from the checkpoint: {error}") from error
        return self.mtp

    def _compiled(self, assistant: Any) -> DraftModel | None:
        if hasattr(assistant, "engine"):
            assistant = assistant.engine.model
        elif adapters.is_peft_model(assistant):
            assistant = adapters.adapted_model(assistant)
        kept = dict(self._assistants)  # A step on another thread may be reading it.
        try:
            model = kept.pop(assistant) if assistant in kept else DraftModel(assistant, self._runner)
        except (UnsupportedModelError, ConfigError) as refusal:
            warn_caller(f"The assistant drafts uncompiled, for one request at a time: {refusal}")
            model = None
        self._assistants = dict([*kept.items(), (assistant, model)][-KEPT_ASSISTANTS:])
        return model
