"""The bytes of an npz archive's members."""

import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from indexers.access.files import File
from indexers.errors import DataError, Unavailable
from indexers.npy.header import SAVE_AGAIN

CHUNK_BYTES = 2**20


def inflate(file: File, offset: int, nbytes: int, most: int, place: str | None) -> Iterator[bytes]:
    """The first `most` bytes of a deflate stream, or all that it has, in chunks."""
    stream, end = zlib.decompressobj(-zlib.MAX_WBITS), offset + nbytes
    while most > 0 and not stream.eof:
        if not (source := stream.unconsumed_tail):
            source = file.read(offset, min(end - offset, most + 1024, CHUNK_BYTES))
            offset += len(source)
        try:
            chunk = stream.decompress(source, min(most, CHUNK_BYTES))
        except zlib.error as error:
            cause = f"its compressed data is damaged ({error})"
            raise DataError(cause, path=file.path, place=place, advice=SAVE_AGAIN) from None
        if not chunk and not source:
            return
        most -= len(chunk)
        yield chunk


class Spill:
    """Inflated members, kept in a nameless temporary file so that their rows can be read in any order."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}
        self._file: File | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Spill, ()

    def locate(self, key: int, chunks: Callable[[], Iterable[bytes]]) -> tuple[File, int]:
        """Where the chunks of `key` lie. They are asked for once."""
        with self._lock:
            try:
                file = self._file = self._file or self._create()
                if key not in self._offsets:
                    with open(file.descriptor, "ab", closefd=False) as stream:
                        offset = stream.tell()
                        stream.writelines(chunks())
                    self._offsets[key] = offset
            except OSError as error:
                cause = f"a compressed npz member cannot be expanded in the temporary folder: {error.strerror}"
                advice = "Point TMPDIR at a folder with room, or save the arrays with numpy.savez."
                raise Unavailable(cause, advice=advice) from error
        return file, self._offsets[key]

    def _create(self) -> File:
        descriptor, path = tempfile.mkstemp(prefix="gpudata-")
        os.unlink(path)
        weakref.finalize(self, os.close, descriptor)
        return File(path, 0, descriptor)
