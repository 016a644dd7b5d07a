"""Running an export's tasks, on local threads or on any executor."""

import itertools
import pickle
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Generic, TypeVar, cast

import cloudpickle

from gpudata.datasets.dataset import Dataset
from gpudata.exporting.feed import Feed
from gpudata.exporting.folder import Claim
from gpudata.exporting.job import Job, Watch
from gpudata.exporting.planning import Plan, Trial, try_out
from gpudata.exporting.target import Target
from gpudata.exporting.verifying import Verifier
from gpudata.runtime.cluster import ClusterError, client_of
from gpudata.version import VERSION
from indexers.base.tasks import abandoned_on, for_workers
from indexers.index.exports.manifest import Part

T = TypeVar("T")
Shared = Callable[[], T]  # gives the value, wherever it is called

_MOST_KEPT = 8  # by a process that is not told when an export ends
_unpacked: dict[str, object] = {}
_unpacking = threading.Lock()

_MOST_SUBMITTED = 2**14  # to another's executor, whose size is unknown
_TICK_SECONDS = 0.1

# Large values that many tasks need, such as a dataset with its index. Each is sent to each process once.


@contextmanager
def shared(value: T, executor: Executor | None) -> Iterator[Shared[T]]:
    """Only with an executor of an unknown kind must the value go with every task. It is still unpickled once."""
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        yield lambda: value
        return
    try:
        with for_workers():
            payload = cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"to go to other processes, the dataset and the ops must be picklable: {error}") from error
    token = secrets.token_hex(8)
    parcel = partial(_Parcel[T], token, VERSION)
    if (client := client_of(executor)) is not None:
        from gpudata.exporting.delivery import delivered

        with delivered(client, token, payload) as fetch:
            del payload
            yield parcel(fetch)
    elif isinstance(executor, ProcessPoolExecutor):
        with NamedTemporaryFile(prefix="gpudata-") as file:
            file.write(payload)
            file.flush()
            del payload
            yield parcel(Path(file.name).read_bytes)
    else:
        yield parcel(partial(bytes, payload))


def forget(token: str) -> None:
    _unpacked.pop(token, None)


@dataclass(frozen=True, repr=False)
class _Parcel(Generic[T]):
    token: str
    version: str
    fetch: Callable[[], Any]

    def __call__(self) -> T:
        with _unpacking:
            if (value := _unpacked.get(self.token)) is None:
                if self.version != VERSION:
                    raise ClusterError(
                        f"a worker on {socket.gethostname()} has gpudata {VERSION}, and the export was started with "
                        f"{self.version}. Install the same there"
                    )
                value = _unpacked[self.token] = pickle.loads(self.fetch())
                for oldest in list(_unpacked)[:-_MOST_KEPT]:
                    forget(oldest)
        return cast(T, value)


# Running tasks through `concurrent.futures`: on local threads, or on any executor.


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


# What an executor runs. A task is small, however large the dataset is.


def trial_of(feed: Shared[Feed]) -> Trial:
    return try_out(feed())


def checksums_of(target: Target, names: Sequence[str], watch: Watch) -> list[int]:
    found = []
    for name in names:
        watch(0)
        found.append(target.checksum(name))
    return found


@dataclass(frozen=True)
class Tasks:
    feed: Shared[Feed]
    plan: Shared[Plan]
    claim: Claim
    helpers: int

    def write(self, number: int, watch: Watch) -> bytes | None:
        return self._job().write(number, watch)

    def restore(self, number: int, listed: Part, watch: Watch) -> None:
        self._job().restore(number, listed, watch)

    def compare(self, number: int, listed: Part, watch: Watch) -> None:
        self._job().compare(number, listed, watch)

    def verify(self, exported: Shared[Dataset], number: int, part: Part, first: int, watch: Watch) -> None:
        Verifier(self._job(), exported()).check(number, part, first, watch)

    def _job(self) -> Job:
        return self.plan().job(self.feed(), self.claim, self.helpers)
