"""The loader's threads. Each makes a whole batch when it can, and helps with another's chunks when it cannot."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar

from indexers.base.arena import Arena, mapped_bytes
from indexers.base.tasks import abandoned_on

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0  # for a thread in a user's function or a compilation, which cannot be interrupted
_WAKE_SECONDS = 0.1  # a Ctrl-C that comes just before a wait, or to another thread, does not end the wait
_thread = threading.local()


class Pending(Generic[T]):
    """Work that was submitted, and later its result or its error."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.cancelled = False
        self._work, self._outcome = work, list[Any]()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            if self.cancelled:
                raise CancelledError
            try:
                self._outcome += self._work(), None
            except StopIteration as error:  # whoever waits for the batch would take it for the end of the epoch
                raise RuntimeError("StopIteration was raised while a batch was made") from error
        except BaseException as error:
            self._outcome += None, error
        self._unfinished.release()

    def result(self) -> T:
        """Wait for the result and return it. It can be taken only once, so that the task keeps no batch alive."""
        while not self._unfinished.acquire(timeout=_WAKE_SECONDS):
            pass
        error, value = self._outcome.pop(), self._outcome.pop()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]


class Workers:
    """A loader's threads, which start with the first work that is submitted."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tasks: deque[Pending[Any]] = deque()
        self._shares: deque[_Share] = deque()
        self._changed = threading.Condition()
        self._local = _Local()
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()

    @classmethod
    def of_this_thread(cls) -> Self | None:
        """The workers that the calling thread belongs to, for code inside a dataset that is not passed them."""
        workers = getattr(_thread, "workers", None)
        return workers if isinstance(workers, cls) else None

    def submit(self, work: Callable[[], T]) -> Pending[T]:
        task = Pending(work)
        with self._changed:
            if self._closed.is_set():  # no thread would ever run it
                raise RuntimeError("the loader is closed")
            while len(self._threads) < self.count:
                self._threads.append(threading.Thread(target=self._serve, name="gpudata", daemon=True))
                self._threads[-1].start()
            self._tasks.append(task)
            self._changed.notify()
        return task

    def share(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        """Call `work` on every item, with help from idle threads. The earliest item's error is raised."""
        share = _Share(work, items, self._local.task)
        if len(items) > 1:
            with self._changed:
                self._shares.append(share)
                self._changed.notify(len(items) - 1)
        share.take_part()
        if len(items) > 1:
            self._withdraw(share)
        share.finish()

    @contextmanager
    def scratch(self) -> Iterator[Arena]:
        """An arena of the calling thread's, for the length of a `with` block."""
        arenas = self._local.arenas
        arena = arenas.pop() if arenas else Arena(mapped_bytes)
        try:
            yield arena
        finally:
            arena.reset()
            arenas.append(arena)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        self._local.arenas.clear()

    def _serve(self) -> None:
        _thread.workers = self
        with abandoned_on(self._closed):
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        """Do one piece of work, or return False once closed. It is a function so that no idle thread holds a batch."""
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._shares or self._closed.is_set())
            if not self._tasks and not self._shares:
                return False
            job = self._tasks.popleft() if self._tasks else self._shares[0]
        if isinstance(job, Pending):
            self._local.task = job
            job.run()
            self._local.task = None
        else:
            job.take_part()
            self._withdraw(job)
        return True

    def _withdraw(self, share: "_Share") -> None:
        with self._changed:
            if share in self._shares:
                self._shares.remove(share)


class _Local(threading.local):
    def __init__(self) -> None:
        self.task: Pending[Any] | None = None
        self.arenas: list[Arena] = []


class _Share:
    """Items that several threads work through together. Each takes the next one that is left."""

    def __init__(self, work: Callable[[Any], None], items: Sequence[Any], task: Pending[Any] | None) -> None:
        self._work, self._items, self._task = work, deque(enumerate(items)), task
        self._errors: dict[int, BaseException] = {}
        self._busy, self._idle = 0, threading.Condition()

    def take_part(self) -> None:
        with self._idle:
            self._busy += 1
        while not self._errors:
            try:
                place, item = self._items.popleft()
            except IndexError:
                break
            try:
                if self._task is not None and self._task.cancelled:
                    raise CancelledError
                self._work(item)
            except BaseException as error:
                self._errors[place] = error
        with self._idle:
            self._busy -= 1
            self._idle.notify()

    def finish(self) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._busy)
        if self._errors:
            raise self._errors[min(self._errors)]
