"""Writes what the sampler drew into a request, and asks the request's stopping criteria."""

import torch
import transformers as hf

from mixpass.errors import MixpassError
from mixpass.runtime.sampler import Draws, LogitsRow
from mixpass.runtime.settings import is_stock


def record(row: LogitsRow, index: int, draws: Draws, logits: torch.Tensor, now: float) -> None:
    """Keeps all that goes with the row's token. The token itself is the caller's to append.

    Entries are written by position, so a step that was interrupted before that can run again.
    """
    request, settings, length = row.request, row.settings, row.length
    if index in draws.errors:
        raise draws.errors[index]
    if draws.tokens[index] < 0:
        raise MixpassError("no token can be chosen: the scores hold NaN or infinity, or every token is excluded")
    if length < request.prompt_length:
        logprob, top = draws.logprobs[index]
        request.prompt_logprobs[length:], request.top_prompt_logprobs[length:] = [logprob], [top]
        return

    if matcher := request.matcher:
        matcher.check([*request.tokens, draws.tokens[index]])
    position = length - request.prompt_length
    request.token_times[position:] = [now]
    if request.num_logprobs is not None:
        logprob, top = draws.logprobs[index]
        request.logprobs[position:], request.top_logprobs[position:] = [logprob], [top]
    if settings.keeps_scores:
        request.scores[position:] = [draws.scores[index].to(torch.float32, copy=True)]
    if settings.keeps_logits:
        request.logits[position:] = [logits[index].to(torch.float32, copy=True)]
    if settings.criteria:
        request.criterion_met = None
        ids = request.history(length + 1, [draws.tokens[index]])[None]
        scores = tuple(each[None] for each in request.scores) or None
        for criterion in settings.criteria:
            if criterion(ids if is_stock(criterion) else ids.to(logits.device), scores):
                by_length = isinstance(criterion, hf.MaxTimeCriteria | hf.MaxLengthCriteria)
                request.criterion_met = length + 1, "length" if by_length else "stop"
                break
