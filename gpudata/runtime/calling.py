"""Calling the user's code for each sample of a batch: in a loader's threads, or in its worker processes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpudata.runtime.workers import Workers

if TYPE_CHECKING:
    from gpudata.runtime.processes import Processes

_CHUNKS_A_THREAD = 4

Function = Callable[..., Any]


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
    fn: Function, count: int, arguments: Callable[[int], tuple[Any, ...]], blame: Callable[[Exception, int], None]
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
        call(range(count))
    else:
        size = max(count // (processes.count if processes else _CHUNKS_A_THREAD * callers.count), 1)
        callers.share(call, [range(count)[first : first + size] for first in range(0, count, size)])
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
