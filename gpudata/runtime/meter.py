"""Where the time of a loader's threads goes."""

import threading
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

OTHER = "other"  # what a worker does between the timed stages: planning, collating and waiting for the GIL
JPEG_PATH = "jpeg by "  # starts the name of the count of JPEGs that one decoder took, on a GPU's back end
_KEPT_WAITS = 10_000


class Totals(NamedTuple):
    """A meter's state at the moment `at`."""

    at: float
    seconds: dict[str, float]
    cpu_seconds: dict[str, float]
    device_seconds: dict[str, float]
    counts: Counter[str]

    def since(self, start: "Totals") -> "Totals":
        """What was added after `start`. `at` is then a length of time."""
        seconds, cpu_seconds, device_seconds = (
            {stage: total - before.get(stage, 0) for stage, total in now.items()}
            for now, before in zip(self[1:4], start[1:4], strict=True)
        )
        return Totals(self.at - start.at, seconds, cpu_seconds, device_seconds, self.counts - start.counts)


class Span(NamedTuple):
    """One timed stretch of one thread's work, for a trace."""

    stage: str
    thread: int
    end: float
    seconds: float


class Meter:
    """The totals over all threads: seconds for each stage, and counts such as "nbytes".

    A `Clock` times the stages on the host. `add` takes the user's "wait" for a batch, and the stages on a device.

    seconds: the time of each stage, on the host and on a device together.
    waits: the latest waits, without the very first, which is start-up.
    started: the totals when the first batch was delivered.
    spans: set it to a deque to keep every timed stretch, for a trace.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.cpu_seconds: defaultdict[str, float] = defaultdict(float)
        self.device_seconds: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self.waits: deque[float] = deque(maxlen=_KEPT_WAITS)
        self.started: Totals | None = None
        self.spans: deque[Span] | None = None
        self._lock, self._local = threading.RLock(), threading.local()

    def add(self, stage: str, seconds: float, nbytes: int = 0) -> None:
        with self._lock:
            self.seconds[stage] += seconds
            self.counts["nbytes"] += nbytes
            if stage != "wait":
                self.device_seconds[stage] += seconds
            elif self.started is not None:
                self.waits.append(seconds)

    def count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[what] += amount
            if what == "samples" and self.started is None:
                self.started = self.totals()

    def clock(self) -> "Clock":
        return Clock(self)

    def resumed_clock(self) -> "Clock":
        """A clock that has run since the calling thread's last lap."""
        clock = Clock(self)
        clock._last, clock._cpu = getattr(self._local, "lapped", (clock._last, clock._cpu))
        clock._untimed = 0.0
        return clock

    def totals(self) -> Totals:
        with self._lock:
            sums = dict(self.seconds), dict(self.cpu_seconds), dict(self.device_seconds)
            return Totals(time.perf_counter(), *sums, self.counts.copy())


class Clock:
    """A timer for the stages of one thread, one after another."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._last, self._cpu = meter, time.perf_counter(), time.thread_time()
        self._untimed = self._cpu - getattr(meter._local, "lapped", (0, self._cpu))[1]

    def lap(self, stage: str, nbytes: int = 0) -> None:
        """Count the time since the last lap towards `stage`."""
        meter, now, cpu = self._meter, time.perf_counter(), time.thread_time()
        with meter._lock:
            meter.seconds[stage] += now - self._last
            meter.cpu_seconds[stage] += cpu - self._cpu
            meter.cpu_seconds[OTHER] += self._untimed
            meter.counts["nbytes"] += nbytes
        if meter.spans is not None:
            meter.spans.append(Span(stage, threading.get_native_id(), now, now - self._last))
        self._last, self._cpu = meter._local.lapped = now, cpu
        self._untimed = 0.0
