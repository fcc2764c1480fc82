"""Times compiled steps."""

import dataclasses
import statistics
import time
from collections.abc import Callable

from jax import Array

BURST_SECONDS = 0.025
BURSTS = 9
SECONDS_FOR_EACH = 5  # A slow contender gets fewer bursts.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared:
    """A compiled step. Each of the functions runs it once."""

    start: Callable[[], object]  # Only queues it.
    finish: Callable[[], object]  # Waits for it, and so for all that was queued.
    results: Callable[[], dict[str, Array]]
    memory: int | None = None  # At the peak, beyond the inputs.


class Stopwatch:
    """Times bursts of queued calls, so that the device never waits for Python. The step must have run before."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._calls = max(1, min(round(BURST_SECONDS / self._seconds_per_call(calls=1)), 200))
        self._laps: list[float] = []

    def _seconds_per_call(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self._prepared.start()
        self._prepared.finish()
        return (time.perf_counter() - start) / calls

    def lap(self) -> None:
        if sum(self._laps) * self._calls < SECONDS_FOR_EACH:
            self._laps.append(self._seconds_per_call(self._calls))

    def seconds(self) -> float:
        return statistics.median(self._laps)
