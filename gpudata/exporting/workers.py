"""Where an export's tasks run, and how large values that they need, such as the dataset, reach each process once."""

import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Generic, TypeVar, cast

from gpudata.exporting.claim import Claim
from gpudata.exporting.feed import ExportFeed
from gpudata.exporting.job import ExportJob, advance
from gpudata.exporting.planning import ExportPlan, Trial, try_out
from gpudata.runtime.cluster import ClusterError, client_of
from gpudata.version import VERSION
from indexers.base.tasks import Task, run_tasks
from indexers.storage.folder import Folder
from indexers.storage.urls import Sealed

T = TypeVar("T")
Shared = Callable[[], T]  # gives the value, wherever it is called
Action = Callable[[ExportJob, int], T]  # what is done to the part with some number

_MOST_KEPT = 8  # by a process that is not told when an export ends
_unpacked: dict[str, object] = {}
_unpacking = threading.Lock()


class Runner(ExitStack):
    """The runner of tasks, on an executor or else on threads. The values that it shares last until its block ends."""

    def __init__(
        self, executor: Executor | None, threads: int, progress: Callable[[str, int, int], object] | None
    ) -> None:
        super().__init__()
        self.executor, self._threads, self._progress = executor, threads, progress

    def share(self, value: T) -> Shared[T]:
        """A small function that gives `value` to a task, wherever that runs."""
        return self.enter_context(_shared(value, self.executor))

    def helpers(self, tasks: int) -> int:
        """How many threads each task may add, if there are so few tasks that threads would be idle."""
        helpers = self._threads // max(tasks, 1) if self.executor is None else 0
        return helpers if helpers > 1 else 0

    def call(self, work: Callable[[], T]) -> T:
        """The result of one piece of work, which this thread does if there is no executor."""
        return work() if self.executor is None else self.run([Task(work)])[0]

    def run(self, tasks: Sequence[Task[T]], stage: str | None = None) -> list[T]:
        """The results of some tasks. If a `stage` is named, their progress is reported under it."""
        progress = partial(self._progress, stage) if self._progress and stage else None
        return run_tasks(tasks, self.executor or self._threads, progress)


def on_part(
    feed: Shared[ExportFeed], plan: Shared[ExportPlan], claim: Claim, helpers: int, action: Action[T], number: int
) -> T:
    """A task that works on one part. Its arguments are small, however large the dataset is."""
    return action(ExportJob(feed(), plan(), claim, helpers), number)


def trial_of(feed: Shared[ExportFeed]) -> Trial:
    return try_out(feed())


def checksums_of(folder: Folder, names: Sequence[str]) -> list[int]:
    found = []
    for name in names:
        advance(0)
        found.append(folder.checksum(name))
    return found


@contextmanager
def _shared(value: T, executor: Executor | None) -> Iterator[Shared[T]]:
    """A function that gives a value to tasks. Each process unpickles the value once.

    It goes through the scheduler for Dask, and through a temporary file for a process pool. For an executor of an
    unknown kind it has to go with every task.
    """
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        yield lambda: value
        return
    try:
        payload = Sealed(value).data
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"to go to other processes, the dataset and the ops must be picklable: {error}") from error
    token = secrets.token_hex(8)
    parcel = partial(_Parcel[T], token, VERSION)
    if (client := client_of(executor)) is not None:
        from gpudata.exporting.delivery import delivered  # which imports Dask

        with delivered(client, token, payload, partial(_forget, token)) as fetch:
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


def _forget(token: str) -> None:
    _unpacked.pop(token, None)


@dataclass(frozen=True, repr=False)
class _Parcel(Generic[T]):
    """A function that gives a shared value in another process, where its first call fetches and unpickles it."""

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
                    _forget(oldest)
        return cast(T, value)
