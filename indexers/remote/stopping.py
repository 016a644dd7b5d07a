"""How a thread that waits for a store is told to give up. It is light to import, for code that may read no URL."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

GRACE_SECONDS = 2.0  # for saving what is finished

_thread = threading.local()


@contextmanager
def abandoned_on(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, this thread's requests end with a CancelledError, however silent the store is."""
    before, _thread.stop = getattr(_thread, "stop", None), stop
    try:
        yield
    finally:
        _thread.stop = before


def abandoned_likewise(work: Callable[[], T]) -> Callable[[], T]:
    """Work for another thread, whose requests end when this one's do."""
    stop = getattr(_thread, "stop", None) or threading.Event()

    def run() -> T:
        with abandoned_on(stop):
            return work()

    return run


def is_abandoned() -> bool:
    stop = getattr(_thread, "stop", None)
    return stop is not None and stop.is_set()


@contextmanager
def brief_after_interrupt() -> Iterator[None]:
    """For a `finally` block that makes requests. The user may have pressed Ctrl-C because the store is silent."""
    if not isinstance(sys.exception(), KeyboardInterrupt):
        yield
        return
    timer = threading.Timer(GRACE_SECONDS, (stop := threading.Event()).set)
    timer.start()
    try:
        with suppress(CancelledError), abandoned_on(stop):
            yield
    finally:
        timer.cancel()
