"""A Dask cluster as a `concurrent.futures` executor, with errors that say what to do."""

import logging
import os
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from gpudata.version import VERSION
from indexers.base.extras import how_to_install
from indexers.base.limits import Limit
from indexers.storage.urls import name_of, scrub

T = TypeVar("T")

PATIENCE = Limit("seconds without a scheduler or workers", "GPUDATA_CLUSTER_TIMEOUT", 30)

_AGAIN = "Then run the same command again: what is finished is kept."


class ClusterError(ConnectionError):
    """The cluster cannot do the work. Nothing is wrong with the data."""


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    """An executor for the Dask scheduler at an address, or in a scheduler file. The cluster runs on afterwards."""
    try:
        import distributed
    except ImportError:
        raise ImportError(f"a scheduler needs Dask. {how_to_install('dask')}") from None

    if address.endswith(".json") and not os.path.isfile(address):  # Dask would wait for it for ever
        raise ClusterError(f"there is no scheduler file {address}. Check the path, and that the scheduler has started")
    place = {"scheduler_file" if address.endswith(".json") else "address": address}
    try:
        client = distributed.Client(**place, timeout=PATIENCE.value, set_as_default=False)
    except OSError:
        raise ClusterError(
            f"no Dask scheduler answered at {name_of(address)} in {PATIENCE.value} s. Check the address that it "
            f"printed, or set {PATIENCE.variable} higher"
        ) from None
    except ValueError as error:
        raise ValueError(f"a scheduler's address is like tcp://HOST:8786: {scrub(str(error))}") from None
    try:
        with _Cluster(client, name_of(address)) as cluster:
            yield cluster
    finally:
        _close(client)


def _close(client: Any) -> None:
    """Close a client without its log. If its scheduler has gone, it would log a traceback beside our own error."""
    log = logging.getLogger("distributed.client")
    was_disabled, log.disabled = log.disabled, True
    try:
        with suppress(OSError):
            client.close()
    finally:
        log.disabled = was_disabled


def client_of(executor: Executor | None) -> Any:
    """The Dask client behind an executor, ours or Dask's own, or None."""
    from_dask = isinstance(executor, _Cluster) or type(executor).__module__ == "distributed.cfexecutor"
    return vars(executor)["_client"] if from_dask else None


def unseen(who: str, path: str) -> ClusterError:
    """The error for a worker that cannot see a file."""
    return ClusterError(
        f"{who} cannot see {path} as this machine does. Every worker needs the same files under the same paths, or "
        "credentials for the same store"
    )


def _some(workers: list[str]) -> str:
    return min(workers) + (f" (and {len(workers) - 1:,} more)" if workers[1:] else "")


def _check_versions(found: Mapping[str, object], role: str) -> None:
    """Raise if another gpudata was found. An OSError is from a worker that has just died, and is ignored."""
    others = [place for place, version in found.items() if version != VERSION and not isinstance(version, OSError)]
    if others:
        version = found[min(others)]
        has = f"gpudata {version}" if isinstance(version, str) else "no gpudata, or an older one"
        cure = "Install the same there"
        raise ClusterError(f"the {role} {_some(others)} has {has}, and this machine has {VERSION}. {cure}")


class _Cluster(Executor):
    """An executor whose tasks fail with a ClusterError where those of Dask's own would vanish or wait for ever."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name
        self._pending: dict[Future[Any], Any] = {}  # with Dask's futures, whose tasks last as long as they do
        self._closed = threading.Event()
        self._check()
        threading.Thread(target=self._watch, name="gpudata-cluster", daemon=True).start()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:  # As a partial, or Dask would search the arguments for futures.
            task = self._client.submit(partial(fn, *args, **kwargs), pure=False)
        except Exception:
            if self._client.status == "running":
                raise
            raise self._lost() from None
        future: Future[T] = Future()
        self._pending[future] = task
        future.add_done_callback(self._forget)
        self._client.loop.add_callback(self._pass_on, task, future)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Give up the tasks that are left."""
        self._closed.set()
        for future in list(self._pending):
            future.cancel()

    def _check(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=PATIENCE.value)
        except TimeoutError:
            raise self._deserted() from None
        version = partial(pkgutil.resolve_name, "gpudata.version:VERSION")  # which runs where gpudata is missing
        _check_versions(self._client.run(version, on_error="return"), "worker")
        try:  # It unpickles the tasks too.
            found = self._client.run_on_scheduler(version)
        except ImportError as error:
            found = error
        _check_versions({self._name: found}, "scheduler")

    def _forget(self, future: Future[Any]) -> None:
        self._pending.pop(future).release()
        if future.cancelled():
            future.set_running_or_notify_cancel()  # which wakes `wait`

    async def _pass_on(self, task: Any, future: Future[Any]) -> None:
        from distributed import KilledWorker

        with suppress(InvalidStateError):  # it has been cancelled
            try:
                result = await self._client.gather(task, asynchronous=True)
            except KilledWorker:
                advice = "Look in their logs; if they ran out of memory, give them more, or fewer threads"
                future.set_exception(ClusterError(f"several workers died during one task. {advice}. {_AGAIN}"))
            except BaseException as error:
                future.set_exception(error if task.status == "error" else self._lost())
            else:
                future.set_result(result)

    def _watch(self) -> None:
        """Fail the tasks once no worker has been able to run them for too long. Dask would wait without end."""
        last_seen = time.monotonic()
        while not self._closed.wait(PATIENCE.value / 4):
            try:
                if not self._pending or self._can_work():
                    last_seen = time.monotonic()
                error = self._paused() if self._ask("ncores") else self._deserted()
            except Exception:
                error = self._lost()
            if time.monotonic() - last_seen < PATIENCE.value:
                continue
            for future in list(self._pending):
                with suppress(InvalidStateError):
                    future.set_exception(error)

    def _can_work(self) -> bool:
        """Whether any worker takes tasks, or is still running one. A paused worker finishes those that it has begun."""
        return bool(self._ask("ncores_running") or self._ask("call_stack"))

    def _ask(self, question: str) -> Any:
        return self._client.sync(getattr(self._client.scheduler, question), callback_timeout=PATIENCE.value)

    def _paused(self) -> ClusterError:
        return ClusterError(
            f"every worker of the scheduler at {self._name} has been paused for {PATIENCE.value} s, as Dask does when "
            f"one has used most of its memory. Restart them with a higher --memory-limit, or fewer threads. {_AGAIN}"
        )

    def _lost(self) -> ClusterError:
        return ClusterError(f"the scheduler at {self._name} has gone, or cancelled the tasks. Restart it. {_AGAIN}")

    def _deserted(self) -> ClusterError:
        return ClusterError(
            f"the scheduler at {self._name} has had no workers for {PATIENCE.value} s. Start some with `dask worker`, "
            f"or set {PATIENCE.variable} higher if they are waiting in a queue. {_AGAIN}"
        )
