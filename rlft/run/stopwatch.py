"""Where a step's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

PHASES = ("rollout", "reward", "score", "update", "sync")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._seconds[phase] += perf_counter() - start

    def take(self) -> dict[str, float]:
        """The times since the last call, as metrics."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"time/{phase}": seconds[phase] for phase in PHASES if seconds}
