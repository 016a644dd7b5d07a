"""The steady rate of a loop that takes batches of any framework, and its trace."""

import itertools
import math
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpudata.benchmarking import machine
from gpudata.benchmarking.supplies import RanOut, Supply, described
from gpudata.loading.stats import Record, costs
from gpudata.runtime.meter import Meter, Span, Totals

Step = Callable[[Any], object]

_WINDOWS = 8
_WARM_UP_SHARE = 0.15
_OVERTIME = 2  # how many times its length a measurement may take to get a second window
_KEPT_TURNS = 10_000


def finish(result: Any) -> None:
    """Wait for what a step has left running on a device."""
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].test.experimental.sync_devices()


class Window(NamedTuple):
    seconds: float
    batches: int
    samples: int


class Turn(NamedTuple):
    """When a batch was asked for, and when it came."""

    asked: float
    came: float


@dataclass
class Timing:
    """One measurement. `cpu_seconds` are those of the whole process and its children."""

    windows: list[Window] = field(default_factory=list)
    turns: deque[Turn] = field(default_factory=lambda: deque(maxlen=_KEPT_TURNS))
    waited: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    storage_bytes: int | None = None
    spent: Totals = field(default_factory=Meter().totals)

    @property
    def total(self) -> Window:
        return Window(*map(sum, zip(*self.windows, strict=True)))

    @property
    def rate(self) -> float:
        return self.total.samples / self.total.seconds

    def record(self, slowed: float = 1) -> Record:
        """The rate as JSON, or what it would be if all took `slowed` times as long.

        `spread` is the deviation between windows, and `error` that of their mean; both are shares of the rate.
        """
        rates = [window.samples / window.seconds for window in self.windows]
        spread = statistics.stdev(rates) / statistics.mean(rates) if rates[1:] else None
        return {
            "samples_per_s": self.rate / slowed,
            "batches_per_s": self.total.batches / self.total.seconds / slowed,
            "spread": spread,
            "error": None if spread is None else spread / math.sqrt(len(rates)),
            "windows": [window._asdict() for window in self.windows],
        }


def measure(feed: Supply, seconds: float, step: Step | None = None) -> Timing:
    """Warm up, and then time about `seconds` in several windows.

    The warm-up takes batches as the measurement does, so none that were made ahead in a pause are counted. It is
    repeated if anything had to be compiled.
    """
    while True:
        compiled, timing = machine.compile_seconds(), Timing()
        try:
            _window(feed, 0, step, Timing())  # a step's first call may be slow, and lets batches pile up
            _window(feed, seconds * _WARM_UP_SHARE, step, Timing())
            _time_windows(feed, seconds, step, timing)
        except RanOut:
            if not timing.windows:
                raise ValueError(
                    "the loader ran out before it could be measured. Pass one that can be iterated again, "
                    "or measure for fewer seconds"
                ) from None
            return timing
        if machine.compile_seconds() == compiled:
            return timing


def _time_windows(feed: Supply, seconds: float, step: Step | None, timing: Timing) -> None:
    cpu, queued, stored = machine.family_cpu_seconds(), machine.queued_seconds(), machine.storage_bytes()
    meter = feed.meter or Meter()
    before = meter.totals()
    try:
        while not timing.windows or timing.total.seconds < seconds * (1 if timing.windows[1:] else _OVERTIME):
            timing.windows.append(_window(feed, seconds / _WINDOWS, step, timing))
        # On a crowded machine, all batches so far may have been made ahead, and then no stage has been timed.
        while feed.meter and not _has_stages(meter.totals().since(before)):
            timing.windows.append(_window(feed, seconds / _WINDOWS, step, timing))
    finally:
        timing.spent = meter.totals().since(before)
        timing.cpu_seconds = machine.family_cpu_seconds() - cpu
        timing.queued_seconds = max(machine.queued_seconds() - queued, 0)
        timing.storage_bytes = None if stored is None else (machine.storage_bytes() or 0) - stored


def _has_stages(spent: Totals) -> bool:
    return any(stage["on"] == "host" for stage in costs(spent, 1, 1)["stages"])


def _window(feed: Supply, seconds: float, step: Step | None, timing: Timing) -> Window:
    """Time one window. It holds whole bursts, so that as much work is under way at its end as at its start."""
    start = asked = time.perf_counter()
    batches, samples, result = 0, 0, None
    while not batches or batches % feed.burst or asked - start < seconds:
        batch = next(feed.batches)
        came = time.perf_counter()
        timing.turns.append(Turn(asked, came))
        timing.waited += came - asked
        batches, samples = batches + 1, samples + feed.size(batch)
        try:
            result = step(batch) if step else None
        except Exception as error:
            error.add_note(f"in a step that was given {described(batch)}; see --framework and --layout")
            raise
        asked = time.perf_counter()
    feed.synchronize()
    if step:
        finish(result)
    return Window(time.perf_counter() - start, batches, samples)


def simulated_step(milliseconds: float) -> Step:
    """A step that sleeps, and so leaves the host idle as a step on a device does."""
    return lambda _batch: time.sleep(milliseconds / 1000)


def events(timing: Timing, spans: Iterable[Span], has_step: bool) -> list[Record]:
    """The calling thread's waits and steps, and the loader's stages meanwhile, in the Trace Event Format."""
    turns, caller, stages = list(timing.turns), threading.get_native_id(), list(spans)
    shown = [Span("wait", caller, turn.came, turn.came - turn.asked) for turn in turns]
    shown += [Span("step", caller, b.asked, b.asked - a.came) for a, b in itertools.pairwise(turns) if has_step]
    start = max(turns[0].asked, stages[0].end if stages else 0)  # both keep only their latest
    shown = [span for span in shown + stages if start <= span.end - span.seconds <= turns[-1].came]
    workers = sorted({span.thread for span in shown} - {caller})
    names = {caller: "training loop"} | {thread: f"loader {number + 1}" for number, thread in enumerate(workers)}
    return [
        *(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": name}}
            for tid, name in names.items()
        ),
        *(
            {
                "ph": "X",
                "name": stage,
                "pid": 1,
                "tid": thread,
                "ts": 1e6 * (end - seconds - start),
                "dur": 1e6 * seconds,
            }
            for stage, thread, end, seconds in shown
        ),
    ]
