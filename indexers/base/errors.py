"""The errors and warnings about data, and helpers for their messages."""

import difflib
import errno
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}


class DataError(Exception):
    """Something is wrong with the data. The message gives the file, the place in it, the cause and the next step.

    path: the file or URL, without credentials, or None if the fault is not that of one file.
    place: the record, member, row, HDU or tile within it, or None.
    cause: what was found.
    advice: what to try next, or None.

    `on_error` can leave out what is damaged. It never skips a failure that says nothing about the data: a store that is
    down or refuses access, a mount that times out, or a shortage of memory or file descriptors.
    """

    others: tuple["DataError", ...] = ()  # the errors of the other files, if no file of a source could be indexed

    def __init__(self, cause: str, *, path: str | None = None, place: str | None = None, advice: str | None = None):
        super().__init__(cause)
        self.cause, self.path, self.place, self.advice = cause, path, place, advice

    def __str__(self) -> str:
        origin = ", ".join(part for part in (self.path, self.place) if part)
        text = f"{origin}: {self.cause}" if origin else self.cause
        return printable(f"{text}. {self.advice}" if self.advice else text)


class Unavailable(DataError):
    """The data cannot be had, as when a store is down. It may well be sound, so this is never skipped."""


class BadPicture(Exception):
    """Some bytes cannot be decoded as a picture. The caller that knows their file turns this into a DataError."""

    advice = 'Replace or remove the picture, or go on without it: open and load with on_error="skip".'

    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice or self.advice


class DataWarning(UserWarning):
    """Something about the data deserves a look, but reading can go on.

    Examples are an empty shard, a file in no known format, splits that are mixed, and a sample that `on_error` has left
    out. `warnings.simplefilter("error", gd.DataWarning)` turns them into errors.
    """


def is_shortage(error: BaseException) -> bool:
    """Whether the process ran out of memory or descriptors. That says nothing of the data, so it is never damage."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Give a warning that points at the user's own line, however deep in gpudata the call is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("gpudata", "indexers"):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), category, stacklevel=level)


@contextmanager
def despite_damage() -> Iterator[None]:
    """Suppress a DataError, for a look at data whose damage is reported elsewhere. `Unavailable` is still raised."""
    try:
        yield
    except Unavailable:
        raise
    except DataError:
        pass


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the names where none is near."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    begun = [name for name in by_folded if wrong and name.startswith(wrong.casefold())]
    if near := begun if len(begun) == 1 else difflib.get_close_matches(wrong.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[near[0]]!r}?"
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"Choose from: {', '.join(names[:40]) or '(none)'}{more}."
