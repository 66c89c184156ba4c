"""The start of a step: each request that is about to decode gets its drafts."""

from mixpass.runtime.drafting import Drafters, ModelDrafter
from mixpass.runtime.drafting.draft_model import DraftModel, Order
from mixpass.runtime.drafting.lengths import draft_lengths
from mixpass.runtime.execution.runner import Runner
from mixpass.runtime.queue import RequestQueue
from mixpass.runtime.request import Request
from mixpass.scheduling.job import MOST_DRAFTS


def _room_for_drafts(request: Request, queue: RequestQueue, runner: Runner) -> int:
    length, scheduler = len(request.ids), queue.scheduler
    if request not in scheduler.decoding or request.computed != length - 1 or request.drafted_at == length:
        return 0
    request.drafted_at, room = length, min(scheduler.limits.batch_max_tokens, request.max_length - length) - 1
    return room if runner.rewindable else min(room, MOST_DRAFTS)


def _most_drafts(rooms: dict[Request, int], rows: list[int], drafters: Drafters, budget: int) -> dict[Request, int]:
    """`rooms`, cut to what pays for the requests whose drafters make an offer."""
    offers = {
        request: offer
        for request, room in rooms.items()
        if room and (drafter := request.drafter) and (offer := drafter.offer(request.ids, room))
    }
    if not offers:
        return rooms
    return rooms | dict(zip(offers, draft_lengths(list(offers.values()), rows, drafters.cost, budget), strict=True))


def draft(runner: Runner, queue: RequestQueue, drafters: Drafters) -> None:
    scheduler, alone = queue.scheduler, []
    orders: dict[DraftModel, dict[Request, Order]] = {model: {} for model in drafters.models}
    with queue.lock:
        rooms = {request: _room_for_drafts(request, queue, runner) for request in scheduler.running if request.drafter}
        rows = [len(request.ids) for request in scheduler.decoding if not request.parked] if rooms else []
        for request, most in _most_drafts(rooms, rows, drafters, scheduler.limits.batch_max_tokens).items():
            if isinstance(drafter := request.drafter, ModelDrafter):
                orders.setdefault(drafter.model, {})[request] = drafter.order(request, most)
            elif drafter and most:
                alone.append((request, drafter, most))
    for request, drafter, most in alone:
        try:
            drafts = drafter.propose(request.ids, most)
        except Exception as error:
            request.engine.finish(request, "error", error)
        else:
            # An assistant's vocabulary may be padded beyond the model's.
            request.drafts = drafts if max(drafts, default=0) < runner.vocab_size else ()
    for model, own in orders.items():
        try:
            guesses = model.draft(list(own.values()), scheduler.pool, scheduler.limits.batch_max_tokens)
        except Exception as error:
            model.forget()
            for request in own:
                request.engine.finish(request, "error", error)
        else:
            for request, order in own.items():
                if order.shadow in guesses:
                    request.drafts = order.shadow.drafts = guesses[order.shadow]
