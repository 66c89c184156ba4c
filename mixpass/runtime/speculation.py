"""The start of a step: each request that is about to decode gets its drafts."""

from mixpass.runtime.drafting import Drafters, ModelDrafter
from mixpass.runtime.drafting.draft_model import DraftModel, Order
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


def draft(runner: Runner, queue: RequestQueue, drafters: Drafters) -> None:
    scheduler, alone = queue.scheduler, []
    orders: dict[DraftModel, dict[Request, Order]] = {model: {} for model in drafters.models}
    with queue.lock:
        for request in [request for request in scheduler.running if request.drafter]:
            drafter, room = request.drafter, _room_for_drafts(request, queue, runner)
            if isinstance(drafter, ModelDrafter):
                orders.setdefault(drafter.model, {})[request] = drafter.order(request, room)
            elif drafter and room:
                alone.append((request, drafter, room))
    for request, drafter, room in alone:
        try:
            drafts = drafter.propose(request.ids)[:room]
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
