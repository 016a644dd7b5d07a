"""Sending bytes to every Dask worker. They go as plugins, which the scheduler also gives to workers that join later."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from distributed import WorkerPlugin, get_worker

from gpudata.runtime.cluster import ClusterError

_PIECE_BYTES = 2**23  # the scheduler holds a copy of a piece for each worker that it is sending it to
_PREFIX = "gpudata "


class _Piece(WorkerPlugin):  # type: ignore[misc,unused-ignore]
    def __init__(self, data: bytes, on_end: Callable[[], object]) -> None:
        self.data, self._on_end = data, on_end

    def teardown(self, worker: Any) -> None:
        self._on_end()


@contextmanager
def delivered(client: Any, token: str, payload: bytes, on_end: Callable[[], object]) -> Iterator[Callable[[], bytes]]:
    """A function that gives a task the payload. Each worker calls `on_end` when it is withdrawn."""
    for name in client.run_on_scheduler(_abandoned):
        _withdraw(client, name)
    with ExitStack() as stack:
        names = {f"{_PREFIX}{client.id} {token} {at}": at for at in range(0, len(payload), _PIECE_BYTES)}
        for name, at in names.items():
            stack.callback(_withdraw, client, name)
            client.register_plugin(_Piece(payload[at : at + _PIECE_BYTES], on_end), name=name)
        del payload
        yield partial(_collected, list(names))


def _collected(names: list[str]) -> bytes:
    plugins = get_worker().plugins
    if not plugins.keys() >= set(names):
        raise ClusterError("a worker lacks the dataset, as if the export had ended. Run the same command again")
    return b"".join(plugins[name].data for name in names)


def _abandoned(dask_scheduler: Any) -> list[str]:
    """The names of the plugins that were left behind by exports that were killed."""
    ours = (name for name in dask_scheduler.worker_plugins if name.startswith(_PREFIX))
    return [name for name in ours if name.split()[1] not in dask_scheduler.clients]


def _withdraw(client: Any, name: str) -> None:
    with suppress(Exception):  # the scheduler or a worker may have gone, which must not hide why
        if client.status == "running":
            client.unregister_worker_plugin(name)
