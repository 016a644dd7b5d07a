"""The entry to storage: functions that take a local path or a URL alike.

`indexers.storage.remote` brings in asyncio and fsspec, so it is imported only when a URL is met.
"""

import errno
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Protocol

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable
from indexers.base.limits import HEADER_BYTES, Limit
from indexers.storage.files import File, FileSet, Stamp, open_local, stamp_of, unreadable
from indexers.storage.folder import Folder, LocalFolder
from indexers.storage.listing import files_of, refuse_unfinished
from indexers.storage.urls import WEB, has_query, is_url, name_of, path_text, remember, urls_among

_MOST_PROBES, _MOST_REQUESTS = 1000, 4
_KEPT_BYTES = 2**26
_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)  # some servers answer anything with one


class SideFiles(Protocol):
    """What lists and reads the small files that describe data: this module, or the members of an archive."""

    def entries_in(self, folder: str) -> Iterator[tuple[str, bool]]: ...

    def stamps_of(
        self, paths: Sequence[str], known: dict[str, Stamp]
    ) -> tuple[dict[str, Stamp], dict[str, DataError]]: ...

    def read_small(self, paths: Sequence[str], limit: Limit | None = None) -> list[bytes | None]: ...


def folder_at(place: Folder | str | os.PathLike[str]) -> Folder:
    """The folder at a path or a URL. Nothing is asked of it yet, and it need not exist."""
    if isinstance(place, Folder):
        return place
    if not is_url(text := path_text(place)):
        return LocalFolder(str(Path(text).expanduser().absolute()))
    from indexers.storage.remote.folder import RemoteFolder

    return RemoteFolder(remember(text).rstrip("/"))


def writable_folder_at(place: str | os.PathLike[str]) -> Folder:
    """The folder at a path or a URL. A place that can take no files is refused."""
    text = path_text(place)
    if is_url(text):
        from indexers.storage.remote.requests import filesystem

        if (name := name_of(text).rstrip("/")).startswith(WEB) or name.count("/") < 2:
            raise ValueError(
                f"{name_of(text)} cannot be written to: give s3://BUCKET/FOLDER, gs://... or a local folder"
            )
        filesystem(text)  # which refuses other schemes, and credentials in the URL
    elif not text or text.startswith(("s3:/", "gs:/")):  # which is what the text of a Path makes of a URL
        raise ValueError(f"give the path of a folder, or a URL as a string, not {text.partition('/')[0]!r}")
    return folder_at(text)


def find_files(parts: Sequence[str], known: dict[str, Stamp], keystones: Sequence[str] = ()) -> list[str]:
    """The data files that some files, folders and globs name, as absolute paths or names of URLs.

    The files of each part are sorted, and the parts keep their order.

    known: it is given the stamps of objects, which listing a store shows anyway.
    keystones: the names of JSON files, each of which is given in place of all else in its folder.
    """
    urls = dict.fromkeys(part for part in urls_among(parts) if not os.path.lexists(part))
    found = {part: files_of(part, keystones) for part in parts if part not in urls}
    refuse_unfinished({path.rpartition(os.sep)[0] or os.sep for paths in found.values() for path in paths})
    if urls:
        from indexers.storage.remote.listing import objects_of

        for url, versions in zip(urls, objects_of(list(urls), keystones), strict=True):
            found[url] = list(versions)
            known |= {name: Stamp(*version, 0) for name, version in versions.items()}
    return [path for part in parts for path in found[part]]


def stamps_of(paths: Sequence[str], known: dict[str, Stamp]) -> tuple[dict[str, Stamp], dict[str, DataError]]:
    """The stamps of files, and the errors of those that have none. An outage or a shortage is raised.

    known: the stamps of objects. Others are asked for theirs, and added.
    """
    stamps, errors = {}, dict[str, DataError]()
    if unknown := [path for path in urls_among(paths) if path not in known]:
        from indexers.storage.remote.listing import versions_of

        for name, version in versions_of(unknown).items():
            if isinstance(version, DataError):
                errors[name] = version
            else:
                known[name] = Stamp(*version, 0)
    for path in (path for path in paths if path not in errors):
        try:
            stamps[path] = known.get(path) or stamp_of(path)
        except Unavailable:
            raise
        except DataError as error:
            errors[path] = error
    return stamps, errors


def open_file(path: str, location: str, size: int, mtime_ns: int) -> AbstractContextManager[File]:
    """The file whose bytes lie at `location`. A DataError is raised if it lacks this size or time."""
    if not is_url(location):
        return open_local(path, location, size, mtime_ns)
    from indexers.storage.remote.files import opened
    from indexers.storage.remote.objects import Version

    return opened(location, Version(size, mtime_ns))


def open_whole(path: str) -> BinaryIO:
    """A small file as a stream, for which an object is fetched whole. An OSError is raised if it is absent."""
    if not is_url(path):
        return open(path, "rb")
    (data,) = read_small([path])
    if data is None:
        raise FileNotFoundError(errno.ENOENT, "there is no such object, or access is denied")
    return io.BytesIO(data)


class RecentFiles:
    """An opener of small files that are read again and again. It keeps the latest objects, to save requests."""

    def __init__(self) -> None:
        self._kept: dict[str, bytes] = {}

    def open(self, path: str) -> BinaryIO:
        if not is_url(path):
            return open_whole(path)
        if (data := self._kept.get(path)) is None:
            data, kept = open_whole(path).read(), list(self._kept.items())
            while kept and sum(len(other) for _, other in kept) > _KEPT_BYTES:
                del kept[0]
            self._kept = dict([*kept, (path, data)])
        return io.BytesIO(data)


def read_small(paths: Sequence[str], limit: Limit | None = None) -> list[bytes | None]:
    """The bytes of each file, or None for one that is absent. A store may say that by refusing the request."""
    fetched: dict[str, bytes | None] = {}
    if urls := urls_among(paths):
        from indexers.storage.remote import objects

        fetched = dict(zip(urls, objects.read_all(urls, limit), strict=True))
    return [fetched[path] if path in fetched else _read(path, limit) for path in paths]


def any_remote(paths: Iterable[str]) -> bool:
    """Whether reading these files means waiting for a store."""
    return bool(urls_among(paths))


def is_gone(path: str) -> bool:
    """Whether a file is known not to exist. A store is not asked."""
    return not (is_url(path) or os.path.exists(path))


def may_lie_beside(path: str, others: Iterable[str]) -> bool:
    """Whether one of some other files exists beside a file, or that cannot be told. Only the first few are tried."""
    if has_query(path):  # the others would need signatures of their own
        return True
    return any(map(exists, islice(others, _MOST_REQUESTS if is_url(path) else _MOST_PROBES)))


def worth_a_look(path: str, is_unlikely: Callable[[str], bool]) -> bool:
    """Whether to look for side files near a file. In a store each look is a request, so unlikely ones are left out."""
    return not (is_url(path) and is_unlikely(path))


def absolute(path: str) -> str:
    """The absolute path, or a URL's name without a final slash."""
    if is_url(path) and not os.path.lexists(path):
        return remember(path).rstrip("/")
    return os.path.abspath(path if os.path.lexists(path) else os.path.expanduser(path))


def real(path: str) -> str:
    """The path with its links followed."""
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
    """The files of a source. `disk_cache` is the limit, in bytes, of what is kept of objects."""
    if not urls_among(paths if locations is None else locations):
        return FileSet(paths, sizes, mtimes_ns, locations)
    from indexers.storage.remote.cache import DiskCache
    from indexers.storage.remote.files import RemoteFileSet

    return RemoteFileSet(paths, sizes, mtimes_ns, locations, DiskCache.of_size(disk_cache) if disk_cache else None)


def entries_in(folder: str) -> Iterator[tuple[str, bool]]:
    """Each name directly in a folder, and whether it is a folder's. There are none if it is absent or forbidden."""
    if is_url(folder):
        from indexers.storage.remote.listing import entries_of

        yield from entries_of(folder)
        return
    try:
        with os.scandir(folder or os.sep) as listing:
            for entry in listing:
                yield entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    except OSError as error:
        raise unreadable(folder, error) from error


def read_texts(paths: Sequence[str]) -> list[str | None]:
    """The text of each side file, or None where there is no such file."""
    texts: list[str | None] = []
    for path, data in zip(paths, read_small(paths, HEADER_BYTES), strict=True):
        if data is None or (is_url(path) and _PAGE.match(data)):
            texts.append(None)
        else:
            texts.append(data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n"))
    return texts


def _read(path: str, limit: Limit | None) -> bytes | None:
    if "\0" in path:  # a name that comes from the data may be one that no file can have
        return None
    try:
        if limit:
            limit.check(os.stat(path).st_size, path=path)
        return Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError, UnicodeEncodeError):
        return None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return None
        raise unreadable(path, error) from error
