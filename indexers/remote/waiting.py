"""Making many requests at once on fsspec's event loop, from ordinary threads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_AT_ONCE, _MOST_THREADS = 128, 32
_WAKE_SECONDS = 0.1
_thread = threading.local()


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


def each(request: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """Wait for `gather`. Ctrl-C ends the requests too."""
    if not items:
        return []
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(gather(request, items), get_loop())
    try:
        return _result(future)
    finally:
        future.cancel()


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, for work that makes its requests one after another. The earliest item's error is raised."""
    if len(items) < 2:
        return list(map(work, items))
    stop, pool = threading.Event(), ThreadPoolExecutor(_MOST_THREADS, "gpudata-request")

    def run(item: T) -> R:
        with abandoned_on(stop):
            return work(item)

    try:
        return [_result(future) for future in [pool.submit(run, item) for item in items]]
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _result(future: Future[R]) -> R:
    stop = getattr(_thread, "stop", None)
    while wait([future], _WAKE_SECONDS).not_done:
        if stop is not None and stop.is_set():
            raise CancelledError
    return future.result()


@contextmanager
def abandoned_on(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, this thread's requests end with a CancelledError, however silent the store is."""
    _thread.stop = stop
    try:
        yield
    finally:
        _thread.stop = None
