"""The start of a step: each request that is about to decode gets its drafts."""

from mixpass.runtime.drafting import Drafter, Drafters, ModelDrafter
from mixpass.runtime.drafting.draft_model import DraftModel, Order
from mixpass.runtime.drafting.lengths import draft_lengths
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.queue import RequestQueue
from mixpass.runtime.request import Request
from mixpass.scheduling.job import MOST_DRAFTS
from mixpass.scheduling.scheduler import Limits, Scheduler


def _room_for_drafts(request: Request, scheduler: Scheduler[Request], runner: Runner) -> int:
    length = len(request.ids)
    if request not in scheduler.decoding or request.computed != length - 1 or request.drafted_at == length:
        return 0
    request.drafted_at, room = length, min(scheduler.limits.batch_max_tokens, request.max_length - length) - 1
    return room if runner.rewindable else min(room, MOST_DRAFTS)


def _most_drafts(scheduler: Scheduler[Request], runner: Runner, drafters: Drafters) -> dict[Request, int]:
    """The room of each request that drafts, cut to what pays if its drafter makes an offer."""
    rooms = {request: _room_for_drafts(request, scheduler, runner) for request in scheduler.running if request.drafter}
    offers = {
        request: offer
        for request, room in rooms.items()
        if room and (drafter := request.drafter) and (offer := drafter.offer(request.ids, room))
    }
    if not offers:
        return rooms
    rows = [len(request.ids) for request in scheduler.decoding if request.computed < len(request.ids)]
    lengths = draft_lengths(list(offers.values()), rows, drafters.cost, scheduler.limits.batch_max_tokens)
    return rooms | dict(zip(offers, lengths, strict=True))


def draft(runner: Runner, queue: RequestQueue, drafters: Drafters) -> None:
    if not drafters.used:
        return
    orders: dict[DraftModel, dict[Request, Order]] = {model: {} for model in drafters.models}
    alone: list[tuple[Request, Drafter, int]] = []

    def plan(scheduler: Scheduler[Request]) -> Limits:
        for request, most in _most_drafts(scheduler, runner, drafters).items():
            if isinstance(drafter := request.drafter, ModelDrafter):
                orders.setdefault(drafter.model, {})[request] = drafter.order(request, most)
            elif drafter and most:
                alone.append((request, drafter, most))
        return scheduler.limits

    limits = queue.plan_drafts(plan)
    for request, drafter, most in alone:
        try:
            drafts = drafter.propose(request.ids, most)
        except Exception as error:
            queue.end(request, "error", error)
        else:
            # An assistant's vocabulary may be padded beyond the model's.
            request.drafts = drafts if max(drafts, default=0) < runner.vocab_size else ()
    for model, own in orders.items():
        try:
            guesses = model.draft(list(own.values()), limits)
        except Exception as error:
            model.forget()
            for request in own:
                queue.end(request, "error", error)
        else:
            for request, order in own.items():
                if order.shadow in guesses:
                    request.drafts = order.shadow.drafts = guesses[order.shadow]
