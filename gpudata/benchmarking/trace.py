"""A measurement as events of the Trace Event Format, which Perfetto opens."""

import itertools
import threading
from collections.abc import Iterable

from gpudata.benchmarking.timing import Timing
from gpudata.loading.stats import Record
from gpudata.runtime.meter import Span


def events(timing: Timing, spans: Iterable[Span], has_step: bool) -> list[Record]:
    """The calling thread's waits and steps, and the loader's stages in that same time."""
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
