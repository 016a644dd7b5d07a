"""Running a job's tasks through `concurrent.futures`: on local threads, or on any executor."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from gpudata.exporting.job import Job, Watch

Progress = Callable[[int, int], None]

_MOST_SUBMITTED = 4096  # to another's executor, whose size is unknown
_TICK_SECONDS = 0.1


class _Tally:
    """A watch for tasks in this process."""

    def __init__(self) -> None:
        self.samples, self.stopped, self._lock = 0, False, threading.Lock()

    def __call__(self, samples: int) -> None:
        if self.stopped:
            raise CancelledError
        with self._lock:
            self.samples += samples


def _unwatched(_samples: int) -> None:
    """A task elsewhere counts when it ends."""


def run_tasks(
    task: Callable[[int, Watch], None],
    job: Job,
    numbers: Sequence[int],
    executor: Executor | None,
    threads: int,
    progress: Progress,
) -> None:
    """Call `task` for these parts. The first error ends it, once the tasks that had begun have ended."""
    tally, waiting, running = _Tally(), iter(numbers), dict[Future[None], int]()
    total = sum(len(job.span(number)) for number in numbers)
    watch, most = (tally, 2 * threads) if executor is None else (_unwatched, _MOST_SUBMITTED)
    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(threads, "gpudata-export"))
        try:
            while True:
                for number in itertools.islice(waiting, most - len(running)):
                    running[pool.submit(task, number, watch)] = number
                progress(tally.samples, total)
                if not running:
                    return
                for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                    number = running.pop(future)
                    future.result()
                    tally(0 if executor is None else len(job.span(number)))
        finally:
            tally.stopped = True
            wait([future for future in running if not future.cancel()])
