"""Where the worker threads' time goes."""

import threading
import time
from collections import Counter, defaultdict


class Meter:
    """Totals over all threads: seconds for each stage, and counts such as "nbytes"."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, stage: str, seconds: float, nbytes: int = 0) -> None:
        with self._lock:
            self.seconds[stage] += seconds
            self.counts["nbytes"] += nbytes

    def count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[what] += amount

    def clock(self) -> "Clock":
        return Clock(self)


class Clock:
    """Times the stages of one thread, one after another."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._last = meter, time.perf_counter()

    def lap(self, stage: str, nbytes: int = 0) -> None:
        """Put the time since the last lap down to `stage`."""
        last, self._last = self._last, time.perf_counter()
        self._meter.add(stage, self._last - last, nbytes)
