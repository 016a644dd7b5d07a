"""What is raised inside this package when some bytes give no picture."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from indexers.errors import DataError, is_shortage
from indexers.limits import Limit

CONVERT = "Save it as a PNG, or as a TIFF with deflate."


class BadPicture(Exception):
    """The cause alone. Whoever knows where the bytes came from makes a DataError of it."""

    advice = 'Replace or remove the picture, or go on without it: open and load with on_error="skip".'

    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice or self.advice


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Turns what a library raises of a picture in this format, which may be anything, into a BadPicture."""
    try:
        yield
    except (BadPicture, DataError, MemoryError):
        raise
    except Exception as error:
        if is_shortage(error) or str(error).startswith("out of memory"):  # the second is Pillow's
            raise
        raise BadPicture(f"the {name} picture cannot be decoded ({error})") from error


def check_limit(limit: Limit, amount: int) -> None:
    try:
        limit.check(amount)
    except DataError as error:
        raise BadPicture(error.cause, error.advice) from None


def rare_codecs(picture: str) -> Any:
    """The module imagecodecs, or a refusal of the `picture` that needs it."""
    try:
        return importlib.import_module("imagecodecs")
    except ImportError:
        cause = f"{picture} can be read exactly only with imagecodecs"
        raise BadPicture(cause, "Install it: pip install 'gpudata[tiff]'.") from None
