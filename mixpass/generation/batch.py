"""`generate_batch`: ragged prompts in, transformers' `GenerationOutput`s out."""

import copy
from collections import OrderedDict
from itertools import islice
from numbers import Integral, Real
from typing import Any

from tqdm.auto import tqdm

from mixpass.errors import RequestError
from mixpass.hf import transformers_private
from mixpass.runtime.engine import Engine
from mixpass.runtime.intake import make_request
from mixpass.runtime.request import Request
from mixpass.runtime.settings import invalid_settings_refused


def generate_batch(
    engine: Engine,
    inputs: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """`settings` are those of `Engine.submit`. The engine always persists, and is compiled already."""
    settings |= _batching_settings(continuous_batching_config, settings)
    config = engine.model.generation_config if generation_config is None else generation_config
    copies = settings.pop("num_return_sequences", None) or config.num_return_sequences or 1
    seed = settings.pop("seed", None)
    config = copy.deepcopy(config)
    with invalid_settings_refused():
        settings = config.update(num_return_sequences=1, **settings)

    if (share := getattr(continuous_batching_config, "max_memory_percent", None)) is not None:
        if not (isinstance(share, Real) and 0 < float(share) <= 1):
            raise RequestError(f"max_memory_percent must be above 0 and at most 1, not {share!r}")
        engine.limit_memory(float(share))
    engine.refresh()
    requests: dict[str, Request] = {}
    for index, prompt in enumerate(inputs):
        for name in [*(f"req_{index}__child#{child}" for child in range(copies - 1)), f"req_{index}"]:
            own_seed = int(seed) + len(requests) if isinstance(seed, Integral) else seed
            try:
                requests[name] = make_request(engine, prompt, config, seed=own_seed, **settings)
            except RequestError as error:
                raise RequestError(f"inputs[{index}]: {error}") from error

    pending = OrderedDict.fromkeys(requests.values())

    def ended() -> list[Request]:
        # A look at all of them would cost each step as much as the queue is long. The others get their turn.
        return [each for each in islice(pending, engine.options.max_running_requests) if each.finish_reason]

    try:
        engine.enqueue(list(requests.values()))
        with tqdm(total=len(requests), unit="request", disable=not progress_bar) as bar:
            while pending:
                engine.run_until(lambda: bool(ended()))
                for request in ended():
                    del pending[request]
                    bar.update()
    finally:
        for request in pending:
            request.cancel()
    return {name: _output(name, request, record_timestamps) for name, request in requests.items()}


def _batching_settings(config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `ContinuousBatchingConfig` that say what to generate. The rest are options of `compile`."""
    if config is None:
        return {}
    defaults = vars(type(config)())
    changed = {name: value for name, value in vars(config).items() if value != defaults.get(name)}
    changed.pop("max_memory_percent", None)
    served = {"logprobs": changed.pop("return_logprobs", None), "seed": changed.pop("seed", None)}
    if served["logprobs"]:
        served["logprobs_mode"] = "processed"  # as transformers' are
    if changed:
        raise RequestError(
            f"continuous_batching_config sets {', '.join(changed)}; size and schedule the loop with the options of "
            "mixpass.compile instead"
        )
    return {name: value for name, value in served.items() if value is not None and name not in settings}


def _output(name: str, request: Request, record_timestamps: bool) -> Any:
    times = request.token_times[: request.new_tokens]
    output = transformers_private.GenerationOutput(
        request_id=name,
        prompt_ids=request.prompt,
        generated_tokens=request.tokens,
        logprobs=request.logprobs,
        error=None if request.error is None else str(request.error),
        status=transformers_private.RequestStatus.FINISHED
        if request.error is None
        else transformers_private.RequestStatus.FAILED,
        created_time=request.submit_time,
        lifespan=(request.submit_time, times[-1] if times else request.submit_time),
        timestamps=times if record_timestamps else None,
    )
    if request.routing is not None:
        output.routed_experts = request.routed_experts
    return output
