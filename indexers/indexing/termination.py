"""SIGTERM as an exception, so that a job that a scheduler stops can save what it has finished."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
