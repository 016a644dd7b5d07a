"""Expanded members of archives, kept in a nameless temporary file so that their parts can be read in any order."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from indexers.base.errors import Unavailable
from indexers.base.limits import EXPANDED_BYTES
from indexers.storage.files import File


class Spill:
    """A temporary file of expanded members.

    It starts afresh when it has taken half of the disk's free room, or as much as expanded data may.
    """

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._file: File | None = None
        self._nbytes, self._owner = 0, os.getpid()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Spill, ()

    def locate(self, key: int, chunks: Callable[[], Iterable[bytes]]) -> tuple[File, int]:
        """The file and the offset at which the content of `key` lies. `chunks` gives that content the first time.

        The place stays valid for as long as the caller holds the file.
        """
        if self._owner != os.getpid():  # a forked child must not write over its parent's
            Spill.__init__(self)
        with self._lock:
            if self._file is None or key not in self._offsets:
                try:
                    self._file = self._with_room()
                    with open(self._file.descriptor, "ab", closefd=False) as stream:
                        offset = stream.tell()
                        stream.writelines(chunks())
                        self._offsets[key], self._nbytes = offset, stream.tell()
                except OSError as error:
                    cause = f"a compressed member cannot be expanded in the temporary folder: {error.strerror}"
                    advice = "Point TMPDIR at a folder with room, or save the archive without compression."
                    raise Unavailable(cause, advice=advice) from error
            return self._file, self._offsets[key]

    def _with_room(self) -> File:
        if self._file and self._nbytes < min(EXPANDED_BYTES.value, shutil.disk_usage(tempfile.gettempdir()).free):
            return self._file
        descriptor, path = tempfile.mkstemp(prefix="gpudata-")
        os.unlink(path)
        weakref.finalize(file := File(path, 0, descriptor), os.close, descriptor)
        self._offsets, self._nbytes = {}, 0
        return file
