"""Making many requests at once on fsspec's event loop, from ordinary threads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from indexers.remote.stopping import abandoned_on, is_abandoned

T = TypeVar("T")
R = TypeVar("R")

_MOST_AT_ONCE, _MOST_THREADS = 128, 32
_WAKE_SECONDS = 0.1


async def gather(request: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """The results in the order of `items`. The first failure ends all the other requests."""
    if len(items) == 1:
        return [await request(items[0])]
    results: list[Any] = [None] * len(items)
    places = iter(range(len(items)))

    async def work() -> None:
        for place in places:
            results[place] = await request(items[place])

    workers = [asyncio.ensure_future(work()) for _ in range(min(len(items), _MOST_AT_ONCE))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return results


def each(request: Callable[[T], Awaitable[R]], items: Sequence[T], grace_seconds: float = 0) -> list[R]:
    """Wait for `gather`. Ctrl-C ends the requests too, as does `abandoned_on` after `grace_seconds`."""
    if not items:
        return []
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(gather(request, items), get_loop())
    try:
        return _result(future, grace_seconds)
    finally:
        future.cancel()


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, for work that makes its requests one after another. The earliest item's error is raised."""
    if len(items) < 2:
        return list(map(work, items))
    stop, places, futures = threading.Event(), iter(range(len(items))), [Future[R]() for _ in items]

    def serve() -> None:
        with abandoned_on(stop):
            while not stop.is_set() and (place := next(places, None)) is not None:
                try:
                    futures[place].set_result(work(items[place]))
                except BaseException as error:
                    futures[place].set_exception(error)

    # Python would wait at its exit for a pool's threads, and so for the store.
    threads = [threading.Thread(target=serve, name="gpudata-request", daemon=True) for _ in futures[:_MOST_THREADS]]
    try:
        for thread in threads:
            thread.start()
        return [_result(future) for future in futures]
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _result(future: Future[R], grace_seconds: float = 0) -> R:
    while wait([future], _WAKE_SECONDS).not_done:
        if is_abandoned() and wait([future], grace_seconds).not_done:
            raise CancelledError
    return future.result()
