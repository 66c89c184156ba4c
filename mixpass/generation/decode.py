"""Builds `generate`'s result a column at a time, showing streamers and criteria just what transformers would.

Neither can change a token, so the rows need not wait for them. A row that ran past its stop is truncated.
"""

from contextlib import closing
from typing import Any

import torch

from mixpass.generation.rows import GenerateCall, RowDecoder
from mixpass.runtime.settings import is_stock


def decode(call: GenerateCall, rows: RowDecoder) -> tuple[torch.Tensor, Any, Any]:
    """The sequences, and the scores and logits if the call keeps them."""
    criteria, streamer = call.criteria, call.options["streamer"]
    # The stock criteria run anywhere, and on the host they do not synchronize with the device.
    device = "cpu" if all(map(is_stock, criteria)) else call.input_ids.device
    sequences = call.input_ids.to(device)
    unfinished = torch.ones(len(sequences), dtype=torch.bool, device=device)
    scores: tuple[torch.Tensor, ...] | None = () if call.keeps_scores else None
    logits: tuple[torch.Tensor, ...] | None = () if call.keeps_logits else None
    with call.engine.one_call(), closing(rows):
        rows.start()
        while True:
            column = rows.next_column(sequences)
            if scores is not None:
                scores += (column.scores,)
            if logits is not None:
                logits += (column.logits,)
            sequences = torch.cat([sequences, torch.tensor(column.tokens, device=device)[:, None]], 1)
            if streamer is not None:
                streamer.put(torch.tensor(column.tokens))
            unfinished &= ~criteria(sequences, scores)
            going = unfinished.tolist()
            if not any(going):
                break
            rows.proceed(column.tokens, going)
    if streamer is not None:
        streamer.end()
    return sequences.to(call.input_ids.device), scores, logits
