"""Long work as tasks, on threads or on any executor: how they are run, counted and stopped."""

import itertools
import math
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")
Progress = Callable[[int, int], object]  # is told how much is done, and the total

GRACE_SECONDS = 2.0  # for saving what is finished

_CGROUPS = Path("/sys/fs/cgroup")
_MOST_SUBMITTED = 2**14  # to another's executor, whose size is unknown
_LAST_SECONDS = 10.0  # well within the half minute that schedulers leave before they kill
_TICK_SECONDS = 0.1  # waking also lets Ctrl-C be seen

_thread = threading.local()


@dataclass(frozen=True, repr=False)  # executors log the repr, and the work may hold credentials
class Task(Generic[T]):
    """A piece of work. Its `size` is what it adds to the progress."""

    work: Callable[[], T]
    size: int = 0

    def __call__(self) -> T:
        return self.work()


def run_tasks(
    tasks: Sequence[Task[T]],
    workers: int | Executor,
    progress: Progress | None = None,
    take: Callable[[T], object] | None = None,
) -> list[T]:
    """The results of tasks, in their order. If some fail, the error of the first in the list is raised.

    After an error, Ctrl-C or SIGTERM no further task starts, and those on threads are abandoned and waited for.

    workers: a count of threads, or an executor.
    progress: called in this thread, at the start, as tasks end and ten times a second.
    take: called in this thread with each result as it comes, which is then not kept.
    """
    results: dict[int, T] = {}
    with tidy_on_sigterm(), _Run(tasks, workers, in_order=False) as run:
        for place, result in run.results(progress):
            if take:
                take(result)
            else:
                results[place] = result
    return [results[place] for place in sorted(results)]


def stream_tasks(tasks: Sequence[Task[T]], threads: int, progress: Progress | None = None) -> Iterator[T]:
    """The results that `run_tasks` would give, one by one. Only a few tasks run ahead of the one that is taken."""
    with _Run(tasks, threads, in_order=True) as run:
        for _, result in run.results(progress):
            yield result


def report(amount: int) -> None:
    """Count a part of the running task's size as done. A task in another process counts only when it ends."""
    if counter := getattr(_thread, "counter", None):
        counter.done += amount


class _Counter:
    done = 0


class _Run(Generic[T]):
    """The tasks of one run: those that wait, those under way, and those whose results wait."""

    def __init__(self, tasks: Sequence[Task[T]], workers: int | Executor, in_order: bool) -> None:
        self._is_own = isinstance(workers, int)
        self._pool = ThreadPoolExecutor(workers, "gpudata-task") if isinstance(workers, int) else workers
        self._most = 2 * workers if isinstance(workers, int) else _MOST_SUBMITTED
        self._tasks, self._waiting, self._in_order = tasks, iter(range(len(tasks))), in_order
        self._running: dict[Future[T], int] = {}
        self._ended: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()  # `wait` would look at every future each time
        self._results: dict[int, T] = {}
        self._counters: dict[int, _Counter] = {}  # of the tasks that a thread of this process has begun
        self._failure: tuple[int, BaseException] | None = None
        self._stop, self._taken, self._done = threading.Event(), 0, 0

    def __enter__(self) -> "_Run[T]":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._stop.set()
        begun = [future for future in self._running if not future.cancel()]
        if isinstance(error, Terminated):  # the process is to end, even if a task hangs
            wait(begun, _LAST_SECONDS if self._is_own else GRACE_SECONDS)
        elif self._is_own:
            self._pool.shutdown()
        else:  # a task in another process cannot be told to stop
            wait(begun, GRACE_SECONDS if isinstance(error, KeyboardInterrupt) else None)

    def results(self, progress: Progress | None) -> Iterator[tuple[int, T]]:
        """Each result with the place of its task."""
        total = sum(task.size for task in self._tasks)
        while True:
            self._submit()
            if progress:
                progress(self._done + sum(counter.done for counter in list(self._counters.values())), total)
            if not self._running:
                return
            yield from self._due()

    def _submit(self) -> None:
        for place in itertools.islice(self._waiting, self._most - len(self._running) - len(self._results)):
            if isinstance(self._pool, ThreadPoolExecutor):
                future = self._pool.submit(self._work, place)
            else:
                future = self._pool.submit(self._tasks[place])
            self._running[future] = place
            future.add_done_callback(self._ended.put)

    def _due(self) -> Iterator[tuple[int, T]]:
        """Wait until a task has ended or a tick has passed, and give the results whose turn has come."""
        if is_abandoned():
            raise CancelledError
        with suppress(queue.Empty):
            self._note(self._ended.get(timeout=_TICK_SECONDS))
        while self._results and (not self._in_order or self._taken in self._results):
            place = self._taken if self._in_order else next(iter(self._results))
            self._taken += 1
            yield place, self._results.pop(place)
        if self._failure and not any(place < self._failure[0] for place in self._running.values()):
            raise self._failure[1]

    def _work(self, place: int) -> T:
        _thread.counter = self._counters[place] = _Counter()
        with abandoned_on(self._stop):
            return self._tasks[place]()

    def _note(self, future: Future[T]) -> None:
        """Record how a task has ended. After a failure, the tasks that come later in the list are cancelled."""
        place = self._running.pop(future)
        error = CancelledError() if future.cancelled() else future.exception()
        if error is None:
            self._results[place] = future.result()
            self._counters.pop(place, None)
            self._done += self._tasks[place].size
        elif self._failure is None or place < self._failure[0]:
            self._failure, self._waiting = (place, error), iter(())
            for other, later in self._running.items():
                if later > place:
                    other.cancel()


def core_count() -> int:
    """How many threads it takes to keep the usable cores busy."""
    return math.ceil(usable_cores())


def usable_cores() -> float:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, quota / period)
    return cores


@contextmanager
def abandoned_on(stop: threading.Event) -> Iterator[None]:
    """Have this thread's requests end with a CancelledError once `stop` is set, even if the store never answers."""
    before, _thread.stop = getattr(_thread, "stop", None), stop
    try:
        yield
    finally:
        _thread.stop = before


def is_abandoned() -> bool:
    """Whether nobody waits any more for what this thread is doing."""
    stop = getattr(_thread, "stop", None)
    return stop is not None and stop.is_set()


@contextmanager
def brief_after_interrupt() -> Iterator[None]:
    """Give the requests of a `finally` block only a few seconds after Ctrl-C, as a silent store may be its reason."""
    if not isinstance(sys.exception(), KeyboardInterrupt):
        yield
        return
    timer = threading.Timer(GRACE_SECONDS, (stop := threading.Event()).set)
    timer.start()
    try:
        with suppress(CancelledError), abandoned_on(stop):
            yield
    finally:
        timer.cancel()


class Terminated(KeyboardInterrupt):
    """SIGTERM has come. It is a KeyboardInterrupt, so that whatever tidies up after Ctrl-C does so now too."""


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """Have SIGTERM unwind this block, and only then end the process. A handler of the program's own is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    owner, terminated = os.getpid(), False

    def unwind(_number: int, _frame: object) -> None:
        nonlocal terminated
        if os.getpid() != owner:  # a worker that was forked meanwhile
            _die()
        elif not terminated:  # launchers pass the signal on, so it may come twice
            terminated = True
            raise Terminated

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            _die()


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
