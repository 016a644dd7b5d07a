"""A file under a temporary name, with its size and checksum."""

import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crc32c import crc32c

from indexers.arena import Bytes

GO_ON = "When that is put right, the same export goes on from where it stopped"

Buffer = bytes | Bytes

_BLOCK, _FLUSH_BYTES = 2**20, 2**22
_GZIP_EFFORT = 4  # nearly as small as zlib's default, in about half the time


def view_of(buffer: Buffer) -> memoryview:
    return memoryview(buffer) if isinstance(buffer, bytes) else buffer.data


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """An error names the file that it was meant to become."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}. {GO_ON}", str(path)) from error


def blocks_of(path: Path | str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            yield block


def checksum_of(path: Path | str) -> int:
    crc = 0
    for block in blocks_of(path):
        crc = crc32c(block, crc)
    return crc


def flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Output:
    """It lies in `scratch`, and is to become `path`: by a new name if it `stays`, and else by an upload."""

    def __init__(self, scratch: str, path: str, stays: bool, mode: int, gzip: bool = False) -> None:
        self.path, self.nbytes, self.crc, self._flushing, self._stays = path, 0, 0, 0, stays
        self.temporary = f"{scratch}/{secrets.token_hex(8)}.partial"
        self._blamed = path if stays else os.path.dirname(scratch)
        self._gzip = zlib.compressobj(_GZIP_EFFORT, wbits=16 + zlib.MAX_WBITS) if gzip else None
        with writing(self._blamed):
            self._descriptor: int | None = os.open(self.temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def write(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._append(self._gzip.compress(view_of(buffer)) if self._gzip else buffer)

    def rewrite_start(self, start: bytes) -> None:
        with writing(self._blamed):
            self._put(memoryview(start), 0)
            self.crc = checksum_of(self.temporary)

    def close(self) -> None:
        if self._gzip:
            self._append(self._gzip.flush())
        self._start_flush()
        self._release()

    def discard(self) -> None:
        """Remove it, unless it has been renamed."""
        with suppress(OSError):
            self._release()
        with suppress(OSError):
            os.unlink(self.temporary)

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with writing(self._blamed):
                os.close(descriptor)

    def _append(self, buffer: Buffer) -> None:
        view = view_of(buffer)
        with writing(self._blamed):
            for at in range(0, len(view), _BLOCK):  # so that the write finds in the cache what the checksum read
                self.crc = crc32c(block := view[at : at + _BLOCK], self.crc)
                self._put(block, self.nbytes)
                self.nbytes += len(block)
                if self.nbytes - self._flushing >= _FLUSH_BYTES:
                    self._start_flush()

    def _put(self, data: memoryview, offset: int) -> None:
        assert self._descriptor is not None
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def _start_flush(self) -> None:
        """On Linux this sets the disk to work without waiting for it, which leaves little for the last flush."""
        first, self._flushing = self._flushing, self.nbytes
        if self._stays and hasattr(os, "posix_fadvise") and self._descriptor is not None and self.nbytes > first:
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, first, self.nbytes - first, os.POSIX_FADV_DONTNEED)
