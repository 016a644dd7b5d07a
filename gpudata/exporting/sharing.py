"""Large values that many tasks need, such as a dataset with its index. Each is sent to each process once."""

import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Generic, TypeVar, cast

import cloudpickle

from gpudata.runtime.cluster import ClusterError, client_of
from gpudata.version import VERSION
from indexers.remote.credentials import for_workers

T = TypeVar("T")
Shared = Callable[[], T]  # gives the value, wherever it is called

_MOST_KEPT = 8  # by a process that is not told when an export ends
_unpacked: dict[str, object] = {}
_unpacking = threading.Lock()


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
