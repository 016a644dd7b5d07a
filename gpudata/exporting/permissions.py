"""Who may use an export's files: nobody who may not read its source, or the export that it replaces."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, filterfalse

from gpudata.exporting.target import Target
from indexers.errors import DataError
from indexers.exports.manifest import MANIFEST, PARTS, read_parts
from indexers.exports.tables import file_sets_of
from indexers.indexing.opening import Indexed
from indexers.remote import is_url


def mode_for(target: Target, sources: list[Indexed]) -> int:
    """The permissions to create files with, before the umask. A store has its own rules."""
    if not target.is_local:
        return target.mode
    mode, group = target.mode, _group_in(target.root)
    read = (path for source in sources for files in file_sets_of(source.table) for path in files.paths)
    folders = (origin for source in sources for origin in source.origins)
    for path in filterfalse(is_url, chain(folders, read, _earlier_files(target))):
        with suppress(OSError):  # a glob, or a file whose loss is told when it is read
            found = os.stat(path)
            if not found.st_mode & stat.S_IROTH:
                is_for_group = found.st_mode & stat.S_IRGRP and found.st_gid == group
                mode &= ~stat.S_IRWXO if is_for_group else stat.S_IRWXU
    return mode


def _earlier_files(target: Target) -> Iterator[str]:
    yield target.path(MANIFEST)
    with suppress(DataError):  # there is no export, or one whose damage is told later
        yield from (target.path(file.path) for part in read_parts(target.path(PARTS)) for file in part.files)


def _group_in(folder: str) -> int:
    """The group that a new file gets in a folder, which may not exist yet."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    found = os.stat(folder)
    return found.st_gid if found.st_mode & stat.S_ISGID else os.getegid()
