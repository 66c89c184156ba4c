"""`max_step_seconds`: from the times of past steps to a budget in tokens, since the scheduler reads no clock."""

from collections import deque
from collections.abc import Sequence

from mixpass.runtime.drafting.cost import StepCost
from mixpass.scheduling.job import Job

LEAST_TOKENS = 8
LEAST_SHARE = 1 / 3  # of a step, that prefill gets even if the decodes alone take too long
USUAL_CHUNK = 512  # tokens, among which the reading of the weights is shared


class Pacer:
    """Keeps the prefill *work* that fits a step: its tokens, each weighted by the context that it attends to.

    A step's time is a fixed part plus a part in proportion to the work. Scaling the work by the wanted time over the
    measured one therefore never overshoots from below, and closes in from above.
    """

    def __init__(self, seconds: float, cost: StepCost) -> None:
        self._seconds, self._cost = seconds, cost
        self._work = 0.0
        self._decode_seconds = deque[float](maxlen=4)  # of the last steps that only decoded; one may be a hiccup

    def budget(self, prompts: Sequence[Job], running: int) -> int:
        """Tokens of these prompts for the next step. One that waits may turn out to be cached nearly whole.

        Under a backlog no step only decodes, so their time is not known. A token for each keeps prefill from starving.
        """
        context = max(job.computed or len(job.ids) for job in prompts)
        return max(LEAST_TOKENS, running, int(min(self._work / self._weight(context), 2**31)))

    def observe(self, prefills: Sequence[tuple[int, int]], seconds: float) -> None:
        """`prefills` has the start and the size of each of the step's prefill chunks."""
        if not prefills:
            self._decode_seconds.append(seconds)
            return
        wanted = max(self._seconds, min(self._decode_seconds, default=0) / (1 - LEAST_SHARE))
        work = sum(size * self._weight(start + size // 2) for start, size in prefills) * wanted / max(seconds, 1e-9)
        self._work = work if seconds > wanted else max(work, self._work)

    def _weight(self, context: int) -> float:
        return 1 + self._cost.attention(context) * USUAL_CHUNK / self._cost.matmuls(USUAL_CHUNK)
