"""Modes for new files, so that they are no more readable than the data that they were made from."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from indexers.storage.urls import is_url

PRIVATE, GROUP, PUBLIC = 0o600, 0o660, 0o666  # the umask narrows them further

_READ, _ENTER = 4, 1


def mode_for(sources: Iterable[str], folder: Path) -> int:
    """The mode for a new file in `folder` that is made from these files, such as an index or an expanded copy.

    It is open to everyone only if they and the folders above them are, to the group only if the same group may read
    them, and otherwise to its owner alone. What is made from a URL is private, since that may have taken credentials.
    """
    folder = Path(os.path.realpath(folder))
    passed = {folder, *folder.parents}  # whoever reaches the new file can enter these

    @functools.cache
    def of_folder(name: str) -> int:
        real = Path(os.path.realpath(name))
        mode = _granted(real, os.stat(real), _READ | _ENTER, group)
        for above in set(real.parents) - passed:
            mode &= _granted(above, os.stat(above), _ENTER, group)
        return mode

    mode = PUBLIC
    try:
        group = _group_of_new_files(folder)
        for path in sources:
            if mode == PRIVATE or is_url(path):
                return PRIVATE
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                mode &= of_folder(os.path.dirname(path))
                status = os.stat(path := os.path.realpath(path))
            mode &= of_folder(path.rpartition(os.sep)[0] or os.sep) & _granted(path, status, _READ, group)
    except OSError:
        return PRIVATE
    return mode


def common_mode(paths: Iterable[str], folder: Path) -> int:
    """The mode for an exported file in `folder`, which keeps out whoever may not read these files and folders.

    Unlike `mode_for`, it heeds neither the folders above them nor URLs.
    """
    mode, group = PUBLIC, _group_of_new_files(folder)
    for path in paths:
        with contextlib.suppress(OSError):  # a glob, or a file whose loss is told when it is read
            if not (is_url(path) or (status := os.stat(path)).st_mode & stat.S_IROTH):
                mode &= GROUP if status.st_mode & stat.S_IRGRP and status.st_gid == group else PRIVATE
    return mode


def narrow(path: str | Path, mode: int) -> None:
    """Take from a file of ours the rights that `mode` lacks."""
    with contextlib.suppress(OSError):
        if (now := stat.S_IMODE(os.stat(path).st_mode)) & ~mode:
            os.chmod(path, now & mode)


def _group_of_new_files(folder: Path) -> int:
    status = next(above for above in (folder, *folder.parents) if os.path.exists(above)).stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()


def _granted(path: str | Path, status: os.stat_result, rights: int, group: int) -> int:
    """The widest mode whose readers all have these rights to a file or folder."""
    if status.st_mode >> 3 & rights != rights:
        return PRIVATE
    if status.st_mode & rights == rights:
        return PUBLIC
    return GROUP if status.st_gid == group and not _has_access_list(path) else PRIVATE


def _has_access_list(path: str | Path) -> bool:
    """Whether a file has an access list, with which the group's bits only bound what named users may do."""
    return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
