"""Running long tasks: how many cores they may use, and how they are stopped."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

_CGROUPS = Path("/sys/fs/cgroup")

T = TypeVar("T")

GRACE_SECONDS = 2.0  # for saving what is finished

_thread = threading.local()

# How many cores this process may really use.


def usable_cores() -> float:
    """The cores that it may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, quota / period)
    return cores


# How a thread that waits for a store is told to give up. It is light to import, for code that may read no URL.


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


# SIGTERM as an exception, so that a job that a scheduler stops can save what it has finished.


class Terminated(KeyboardInterrupt):
    """SIGTERM has come. All that tidies up after Ctrl-C does so for this too."""


@contextmanager
def tidy_on_sigterm() -> Iterator[None]:
    """Have SIGTERM unwind this block, and only then end the process. A handler of the program's own is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    owner, terminated = os.getpid(), False

    def unwind(_number: int, _frame: object) -> None:
        nonlocal terminated
        if os.getpid() != owner:  # a worker that was forked meanwhile
            _die()
        elif not terminated:  # launchers pass the signal on, so it may come twice
            terminated = True
            raise Terminated

    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            _die()


def _die() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
