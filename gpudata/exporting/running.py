"""Running tasks through `concurrent.futures`: on local threads, or on any executor."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from gpudata.exporting.job import Watch
from gpudata.exporting.sharing import Shared, shared
from indexers.remote.stopping import abandoned_on

T = TypeVar("T")

_MOST_SUBMITTED = 2**14  # to another's executor, whose size is unknown
_TICK_SECONDS = 0.1


class _Tally:
    """A watch for tasks in this process."""

    def __init__(self) -> None:
        self.samples, self.stop, self._lock = 0, threading.Event(), threading.Lock()

    def __call__(self, samples: int) -> None:
        if self.stop.is_set():
            raise CancelledError
        with self._lock:
            self.samples += samples

    def run(self, task: Callable[[Watch], T]) -> T:
        with abandoned_on(self.stop):
            return task(self)


def _unwatched(_samples: int) -> None:
    """A task elsewhere counts when it ends."""


class Runner(ExitStack):
    """What it has shared is withdrawn when its `with` block ends."""

    def __init__(
        self, executor: Executor | None, threads: int, progress: Callable[[str, int, int], object] | None
    ) -> None:
        super().__init__()
        self.executor, self._threads = executor, threads
        self._progress = progress or (lambda _stage, _done, _total: None)

    def share(self, value: T) -> Shared[T]:
        return self.enter_context(shared(value, self.executor))

    def helpers(self, tasks: int) -> int:
        """The threads that each of so few tasks may add, since they would be idle."""
        helpers = self._threads // max(tasks, 1) if self.executor is None else 0
        return helpers if helpers > 1 else 0

    def call(self, task: Callable[[], T]) -> T:
        if self.executor is None:
            return task()
        future = self.executor.submit(task)
        try:
            while wait([future], _TICK_SECONDS).not_done:  # waking lets Ctrl-C be seen
                pass
            return future.result()
        finally:
            future.cancel()

    def run(self, stage: str | None, tasks: Iterable[tuple[Callable[[Watch], T], int]], total: int) -> list[T]:
        """The results of tasks, which come with their counts of samples. The first error ends it.

        Progress is told if the `stage` has a name.
        """
        tally, waiting, results = _Tally(), enumerate(tasks), dict[int, T]()
        running: dict[Future[T], tuple[int, int]] = {}
        ended: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()  # `wait` would look at every future each time
        here, most = self.executor is None, 2 * self._threads if self.executor is None else _MOST_SUBMITTED
        with ExitStack() as stack:
            pool = self.executor or stack.enter_context(ThreadPoolExecutor(self._threads, "gpudata-export"))
            try:
                while True:
                    for place, (task, samples) in itertools.islice(waiting, most - len(running)):
                        future = pool.submit(partial(tally.run, task) if here else partial(task, _unwatched))
                        running[future] = place, samples
                        future.add_done_callback(ended.put)
                    if stage is not None:
                        self._progress(stage, tally.samples, total)
                    if not running:
                        return [results[place] for place in range(len(results))]
                    try:
                        place, samples = running.pop(future := ended.get(timeout=_TICK_SECONDS))
                    except queue.Empty:
                        continue
                    results[place] = future.result()
                    tally(0 if here else samples)
            finally:
                tally.stop.set()
                wait([future for future in running if not future.cancel()])
