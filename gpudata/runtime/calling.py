"""Calling the user's code for each sample of a batch: in a loader's threads, or in its worker processes."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gpudata.runtime.workers import Workers

if TYPE_CHECKING:
    from gpudata.runtime.processes import Processes

_CHUNKS_A_THREAD = 4

Function = Callable[..., Any]


class _Turns:
    """Lets one thread at a time into users' code that is not thread-safe.

    A process has one for all such code, since two objects may share a file, as two subsets of a dataset do.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._holder = threading.RLock(), 0

    @property
    def is_held_here(self) -> bool:
        return self._holder == threading.get_ident()

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            outer, self._holder = self._holder, threading.get_ident()
            try:
                yield
            finally:
                self._holder = outer


TURNS = _Turns()


class Callers(Workers):
    """Workers with the processes that `call_each` hands the user's code to."""

    def __init__(self, threads: int, processes: "Processes | None") -> None:
        super().__init__(threads + (processes.count if processes else 0))  # one more to wait for each process
        self.processes = processes

    def close(self) -> None:
        if self.processes is not None:
            self.processes.close()
        super().close()


def call_each(
    fn: Function,
    count: int,
    arguments: Callable[[int], tuple[Any, ...]],
    blame: Callable[[Exception, int], None],
    thread_safe: bool = True,
) -> list[Any]:
    """`fn(*arguments(row))` for each of `count` rows. `blame` sees an error and its row before it is raised."""
    callers = Callers.of_this_thread()
    processes = callers.processes if callers and callers.processes and callers.processes.know(fn) else None
    results: list[Any] = [None] * count

    def call(rows: range) -> None:
        done, error = (processes.call if processes else call_in_turn)(fn, [arguments(row) for row in rows])
        if error is not None:
            blame(error, rows[len(done)])
            raise error
        results[rows.start : rows.stop] = done

    if callers is None:
        with nullcontext() if thread_safe else TURNS.taken():
            call(range(count))
        return results
    size = max(count // (processes.count if processes else _CHUNKS_A_THREAD * callers.count), 1)
    chunks = [range(count)[first : first + size] for first in range(0, count, size)]
    if processes or (thread_safe and not TURNS.is_held_here):  # helpers could wait for this thread's turn to end
        callers.share(call, chunks)
    else:
        with TURNS.taken():  # for the whole batch, so that the first that is due is not slowed by later ones
            for chunk in chunks:
                callers.share(call, [chunk])  # which stops if the batch is no longer wanted
    return results


def call_in_turn(fn: Function, arguments: list[tuple[Any, ...]]) -> tuple[list[Any], Exception | None]:
    """The results up to the first error, and that error."""
    results = []
    try:
        for one in arguments:
            results.append(fn(*one))
    except Exception as error:
        return results, error
    return results, None
