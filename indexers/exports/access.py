"""Reading an export's own small files, by path or by URL."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from indexers.remote import filesystem, is_url, retrying
from indexers.remote.failures import status_of

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 16
_ABSENT = (400, 401, 403, 404, 410)  # S3 hides a missing object behind a 403 from those who may not list


def opened(path: str) -> BinaryIO:
    """A URL is fetched whole, with one request."""
    if not is_url(path):
        return open(path, "rb")
    system, key = filesystem(path)
    return io.BytesIO(retrying(path, lambda: system.cat_file(key)))


def read_if_there(path: str) -> bytes | None:
    if not is_url(path):
        try:
            with open(path, "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
    system, key = filesystem(path)

    def request() -> bytes | None:
        try:
            return bytes(system.cat_file(key))
        except Exception as error:
            if status_of(error) in _ABSENT:
                return None
            raise

    return retrying(path, request)


def holds(folder: str, name: str) -> bool:
    """Whether a folder has the marker or the manifest of an export."""
    if not is_url(folder):
        return os.path.exists(os.path.join(folder, name))
    found = read_if_there(f"{folder.rstrip('/')}/{name}")
    return found is not None and not found.lstrip().startswith(b"<")  # some servers answer anything with a page


def parent_of(folder: str) -> str:
    """The root, a bucket and a server are their own parents."""
    if not is_url(folder):
        return os.path.dirname(folder)
    folder = folder.rstrip("/")
    return folder.rpartition("/")[0] if folder.count("/") > 2 else folder


def concurrently(request: Callable[[T], R], arguments: Iterable[T]) -> Iterator[R]:
    """`map` for requests, which mostly wait. The first error ends it."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "gpudata-request") as pool:
        under_way: deque[Future[R]] = deque()
        try:
            for argument in arguments:
                under_way.append(pool.submit(request, argument))
                if len(under_way) >= 2 * _REQUESTS_AT_ONCE:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
