"""Questions about a local path or a URL's name alike. Nothing of a store is imported until a URL is met."""

import os
import re
from collections.abc import Iterator, Sequence

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.limits import HEADER_BYTES
from indexers.storage.files import FileSet, unreadable
from indexers.storage.urls import is_url, remember, urls_among

_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)  # some servers answer anything with one


def absolute(path: str) -> str:
    """For a URL, its name without a final slash."""
    if is_url(path) and not os.path.lexists(path):
        return remember(path).rstrip("/")
    return os.path.abspath(path if os.path.lexists(path) else os.path.expanduser(path))


def real(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def exists(path: str) -> bool:
    """Whether there is such a file."""
    if not is_url(path):
        return os.path.exists(path)
    from indexers.storage.remote import objects

    return objects.first_bytes([path])[0] is not None


def file_set(
    paths: Sequence[str], sizes: Array, mtimes_ns: Array, locations: Sequence[str] | None = None, disk_cache: int = 0
) -> FileSet:
    """`disk_cache` is the limit, in bytes, of what is kept of objects."""
    if not urls_among(paths if locations is None else locations):
        return FileSet(paths, sizes, mtimes_ns, locations)
    from indexers.storage.remote.cache import DiskCache
    from indexers.storage.remote.files import RemoteFileSet

    return RemoteFileSet(paths, sizes, mtimes_ns, locations, DiskCache.of_size(disk_cache) if disk_cache else None)


def names_in(folder: str) -> list[str]:
    """The names of the files in a folder, and perhaps of other things. An OSError may be raised."""
    if not is_url(folder):
        return os.listdir(folder)
    from indexers.storage.remote.listing import under

    try:
        (found,) = under([folder])
    except DataError as error:
        raise OSError(str(error)) from None
    if not found:  # as on a web server without pages for its folders
        raise OSError(f"{folder} cannot be listed")
    return [name[len(folder) + 1 :] for name in found]


def entries_in(folder: str) -> Iterator[tuple[str, bool]]:
    """Each name directly in a folder, and whether it is a folder's. There are none if it is absent or forbidden."""
    if is_url(folder):
        from indexers.storage.remote.listing import entries_of

        yield from entries_of(folder)
        return
    try:
        with os.scandir(folder or os.sep) as listing:
            yield from (
                (entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) for entry in listing
            )
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    except OSError as error:
        raise unreadable(folder, error) from error


def read_texts(paths: Sequence[str]) -> list[str | None]:
    """The text of each side file, or None where there is no such file."""
    fetched: dict[str, bytes | None] = {}
    if urls := urls_among(paths):
        from indexers.storage.remote import objects

        for url, data in zip(urls, objects.read_all(urls, HEADER_BYTES), strict=True):
            fetched[url] = None if data and _PAGE.match(data) else data
    found = (fetched[path] if path in fetched else _read(path) for path in paths)
    texts = (None if data is None else data.decode("utf-8-sig", "replace") for data in found)
    return [text and text.replace("\r\n", "\n").replace("\r", "\n") for text in texts]


def _read(path: str) -> bytes | None:
    try:
        HEADER_BYTES.check(os.stat(path).st_size, path=path)
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error) from error
