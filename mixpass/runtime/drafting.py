"""Draft tokens for speculative decoding, from transformers' own candidate generators.

The engine draws each token from the model as usual and keeps a draft only if it equals the draw. So a drafter
changes how many steps a request takes, and never its output.
"""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from transformers.generation import AssistedCandidateGenerator

from mixpass.errors import RequestError
from mixpass.hf import transformers_private
from mixpass.hf.model import model_device

# transformers tells the user that a filter "may be ignored" unless greedy search has it at its default.
GREEDY = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None, "typical_p": 1.0}


class Drafter:
    """Prompt lookup, or an assistant model."""

    reads_hidden_states = False

    def __init__(self, candidates: Any, width: int, device: torch.device) -> None:
        self.candidates = candidates
        self.width = width  # how many guesses it means to make
        self.device = device
        self.last: list[int] = []
        self.last_start = 0

    def observe(self, start: int, hidden_states: torch.Tensor) -> None:
        """Take the model's last hidden states from position `start` on, if `reads_hidden_states`."""

    def propose(self, ids: list[int]) -> list[int]:
        known = torch.tensor([ids], device=self.device)
        if self.last and isinstance(self.candidates, AssistedCandidateGenerator):
            matches = sum(guess == token for guess, token in zip(self.last, ids[self.last_start : -1], strict=False))
            self.candidates.update_candidate_strategy(known, torch.empty(1, len(self.last) + 1, 0), matches)
        self.last, self.last_start = self.candidates.get_candidates(known)[0][0, len(ids) :].tolist(), len(ids)
        return self.last


class MtpDrafter(Drafter):
    """The checkpoint's multi-token prediction layers, which continue from the model's hidden states."""

    reads_hidden_states = True

    def __init__(self, loaded: Any, device: torch.device) -> None:
        candidates = copy.copy(loaded)  # shares the weights
        candidates.mtp_cache = copy.deepcopy(loaded.mtp_cache)
        super().__init__(candidates, loaded.num_mtp_layers, device)
        self.consumed = 0
        self.unread: list[torch.Tensor] = []  # one row a position, from `consumed` on

    def observe(self, start: int, hidden_states: torch.Tensor) -> None:
        self.unread[max(0, start - self.consumed) :] = hidden_states[max(0, self.consumed - start) :].clone()

    def propose(self, ids: list[int]) -> list[int]:
        hidden_states = torch.stack(self.unread[: len(ids) - 1 - self.consumed])
        self.consumed, self.unread = len(ids) - 1, []
        positions = torch.arange(len(ids), device=self.device)[None]
        guessed, _ = self.candidates.get_candidates(
            torch.tensor([ids], device=self.device),
            model_kwargs={"position_ids": positions, "attention_mask": torch.ones_like(positions)},
            model_outputs=SimpleNamespace(hidden_states=[hidden_states[None]]),
            is_first_iteration=False,
            n_last_matches=len(hidden_states) - 1,
        )
        return guessed[0, len(ids) :].tolist()


class Drafters:
    """Makes each request's drafter, and keeps the multi-token prediction weights loaded between requests."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.mtp: Any = None

    def make(self, config: Any, prompt: list[int], max_length: int, **assistant: Any) -> Drafter | None:
        """`assistant` is `assistant_model`, `target_tokenizer` and `assistant_tokenizer`."""
        lookup, use_mtp = config.prompt_lookup_num_tokens, getattr(config, "use_mtp", None)
        if lookup is None and not use_mtp and assistant["assistant_model"] is None:
            return None
        config = copy.deepcopy(config)
        # The likeliest guess is the best one, and the request's own processors and criteria judge it.
        vars(config).update(GREEDY, num_return_sequences=1, stop_strings=None, max_length=max_length)
        device = model_device(self.model)
        ids = torch.tensor([prompt], device=device)

        def candidates() -> Any:
            return transformers_private.get_candidate_generator(
                self.model,
                generation_config=config,
                input_ids=ids,
                inputs_tensor=ids,
                logits_processor=None,
                model_kwargs={"use_cache": True},
                **assistant,
            )

        if lookup is not None:
            if not isinstance(lookup, int):
                raise RequestError(f"prompt_lookup_num_tokens must be a whole number, not {lookup!r}")
            config._eos_token_tensor = None  # it is on the device, and the search is best run on the host
            return Drafter(candidates(), lookup, torch.device("cpu"))
        if use_mtp:
            try:
                self.mtp = self.mtp or candidates()
            except Exception as error:
                raise RequestError(f"use_mtp cannot load prediction layers from the checkpoint: {error}") from error
            return MtpDrafter(self.mtp, device)
        generator = candidates()
        return Drafter(generator, int(generator.num_assistant_tokens), device)
