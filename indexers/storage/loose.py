"""Files that no index lists, such as the chunks of a Zarr store. They may be absent, and are looked at when read.

Each has a *guide*: the file that says how to read it. A file counts as absent only while its guide is there, since
otherwise a store that has moved would read as fill values. A link is followed only within the guide's folder, since
otherwise a store from a stranger could have any file on the machine read as data.
"""

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, Unavailable
from indexers.base.limits import RECORD_BYTES
from indexers.storage.files import FileSet, Stamp, stamp_of, unreadable
from indexers.storage.paths import exists
from indexers.storage.urls import is_url, urls_among

ABSENT = -1

_ANNEX = re.compile(r"(?<=/annex/objects)/.*")  # git-annex gives each file a folder of its own


class _Passing(FileSet):
    """Files that are read once, and so are not kept open."""

    def _keep(self, number: int) -> bool:
        return False


def stamps_among(paths: Sequence[str], guides: Sequence[str]) -> list[Stamp | None]:
    """The stamp of each file, or None if it is absent."""
    found: dict[str, Stamp | None] = {}
    if urls := urls_among(paths):
        from indexers.storage.remote import objects

        versions = objects.if_present(lambda access: access.version(), urls)
        found = {url: version and Stamp(*version, 0) for url, version in zip(urls, versions, strict=True)}
    stamps = [
        found[path] if path in found else _local_stamp(path, guide) for path, guide in zip(paths, guides, strict=True)
    ]
    _check_guides([guide for guide, stamp in zip(guides, stamps, strict=True) if stamp is None])
    return stamps


def set_of(paths: Sequence[str], stamps: Sequence[Stamp], owner: FileSet) -> FileSet:
    """A FileSet for a read or two of some files. Objects go through the disk cache of `owner`, if it has one."""
    sizes, mtimes_ns, _ = np.array(stamps, np.int64).reshape(-1, 3).T
    if not owner.remote:
        return _Passing(paths, sizes, mtimes_ns)
    from indexers.storage.remote.files import RemoteFileSet

    files = RemoteFileSet(paths, sizes, mtimes_ns)
    files.cache = owner.cache
    return files


def read_whole(
    paths: Sequence[str], guides: Sequence[str], most: int, owner: FileSet, arena: Arena
) -> tuple[Bytes, Array, Array]:
    """The bytes of some files, with the start and the size of each. A size is ABSENT, or at most `most`."""
    data, (starts, sizes) = arena.take(len(paths) * most), np.full((2, len(paths)), ABSENT)
    starts[:] = np.arange(len(paths)) * most
    if not owner.remote:
        from indexers.storage.syscalls import read_files

        read_files(np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8), data, most, sizes)
    elif not owner.cache and len(urls_among(paths)) == len(paths):  # a request for each, where a stamp would make two
        from indexers.storage.remote import objects

        for k, found in enumerate(objects.if_present(lambda access: objects.whole(access, RECORD_BYTES), paths)):
            if found is not None:
                sizes[k] = _checked(paths[k], len(found), most)
                data[starts[k] :][: len(found)] = np.frombuffer(found, np.uint8)
        _check_guides([guides[k] for k in np.flatnonzero(sizes == ABSENT).tolist()])
        return data, starts, sizes
    if rest := np.flatnonzero(sizes == ABSENT).tolist():
        looked_at = zip(rest, stamps_among([paths[k] for k in rest], [guides[k] for k in rest]), strict=True)
        stamps = {k: stamp for k, stamp in looked_at if stamp}
        rest, files = list(stamps), set_of([paths[k] for k in stamps], list(stamps.values()), owner)
        sizes[rest] = [_checked(paths[k], stamp.size, most) for k, stamp in stamps.items()]
        files.read_ranges(np.arange(len(rest)), np.zeros(len(rest), np.int64), sizes[rest], data, starts[rest])
    return data, starts, sizes


def stamps_under(folder: str) -> list[tuple[str, Stamp]] | None:
    """All files in a folder at any depth, or None if it lies in a store, where that might take hours."""
    if is_url(folder):
        return None
    found, seen = [], set()
    for inner, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(inner)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        found += [(path, stamp_of(path)) for name in sorted(names) if os.path.isfile(path := f"{inner}/{name}")]
    return found


def forget_cached(folder: str, owner: FileSet) -> None:
    """Have the next reads of a local folder's files go to the disk."""
    if stamps := dict(stamps_under(folder) or ()):
        set_of(list(stamps), list(stamps.values()), owner).forget_cached()


def _local_stamp(path: str, guide: str) -> Stamp | None:
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno == errno.ENOENT:
            return None
        raise unreadable(path, error) from error
    homes = os.path.realpath(os.path.dirname(guide)), _ANNEX.sub("", os.path.dirname(os.path.realpath(guide)))
    if not any(map(Path(os.path.realpath(path)).is_relative_to, homes)):
        advice = "If you trust it, put the file itself in its place, as `cp -rL` does."
        raise DataError("this link leads out of its array's folder, and is not followed", path=path, advice=advice)
    return stamp_of(path)


def _check_guides(guides: Sequence[str]) -> None:
    for guide in dict.fromkeys(guides):
        if not exists(guide):
            advice = "Open the dataset again where it is now, and leave its files alone while they are read."
            raise Unavailable("the file vanished after it was opened", path=guide, advice=advice)


def _checked(path: str, size: int, most: int) -> int:
    if size > most:
        cause = f"it has more than the {most:,} bytes that a chunk can take"
        raise DataError(cause, path=path, advice="Copy it again.")
    return size
