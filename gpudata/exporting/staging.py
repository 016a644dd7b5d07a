"""Files that appear whole or not at all.

A part's files are written under temporary names and flushed. Then its receipt is published, and then they are renamed.
So whatever an export has put in its folder is on a receipt, and a part is done when all on its receipt is there.
"""

import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from crc32c import crc32c

from indexers.arena import Bytes
from indexers.exports.manifest import Part, Written

WORK = ".gpudata-work"

Buffer = bytes | Bytes

_BLOCK, _FLUSH_BYTES = 2**20, 2**22
_GZIP_EFFORT = 4  # nearly as small as zlib's default, in about half the time


def view_of(buffer: Buffer) -> memoryview:
    return memoryview(buffer) if isinstance(buffer, bytes) else buffer.data


def receipt_path(out: Path, number: int) -> Path:
    return out / WORK / f"{number}.json"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """An error names the file that it was meant to become."""
    try:
        yield
    except OSError as error:
        advice = "When that is put right, the same export goes on from where it stopped"
        raise OSError(error.errno, f"cannot be written: {error.strerror}. {advice}", str(path)) from error


def checksum_of(path: Path | str) -> int:
    crc = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            crc = crc32c(block, crc)
    return crc


def flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lies_inside(folder: Path, out: Path) -> bool:
    """Whether it does so after links are followed."""
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(out))


class Output:
    """A file under a temporary name."""

    def __init__(self, out: Path, path: Path, gzip: bool = False) -> None:
        self.path, self.nbytes, self.crc, self._flushing = path, 0, 0, 0
        self.temporary = f"{out}/{WORK}/{secrets.token_hex(8)}.partial"
        self._gzip = zlib.compressobj(_GZIP_EFFORT, wbits=16 + zlib.MAX_WBITS) if gzip else None
        with writing(path):
            self._descriptor: int | None = os.open(self.temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._append(self._gzip.compress(view_of(buffer)) if self._gzip else buffer)

    def rewrite_start(self, start: bytes) -> None:
        with writing(self.path):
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
            with writing(self.path):
                os.close(descriptor)

    def _append(self, buffer: Buffer) -> None:
        view = view_of(buffer)
        with writing(self.path):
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
        if hasattr(os, "posix_fadvise") and self._descriptor is not None and self.nbytes > first:
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, first, self.nbytes - first, os.POSIX_FADV_DONTNEED)


def publish(out: Path, path: Path, buffers: Iterable[Buffer]) -> int:
    """Write one file durably and atomically, and give its checksum."""
    output = Output(out, path)
    try:
        output.write(buffers)
        output.close()
        with writing(path):
            flush(output.temporary)
            os.replace(output.temporary, path)
            flush(path.parent)
    finally:
        output.discard()
    return output.crc


class Staging:
    """The files of one part. Those that are not published when its `with` block ends are removed."""

    def __init__(self, out: Path, number: int) -> None:
        self._out, self._receipt = out, receipt_path(out, number)
        self._outputs: dict[str, tuple[Output, str, str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for output, _role, _field in self._outputs.values():
            output.discard()

    def create(self, path: str, role: str, field: str | None, gzip: bool = False) -> Output:
        if path in self._outputs:
            raise ValueError(f"two samples would be written to {self._out / path}: rename the file of one")
        self._outputs[path] = Output(self._out, self._out / path, gzip), role, field
        return self._outputs[path][0]

    def publish(self, part: Part) -> None:
        """Add the closed files to `part`, and put them in their places. It does no harm if a twin task has done so."""
        outputs = [output for output, _, _ in self._outputs.values()]
        for path, (output, role, field) in self._outputs.items():
            part.files.append(Written(path, output.nbytes, output.crc, role, field))
        for output in outputs:
            with writing(output.path):
                flush(output.temporary)
            if os.path.lexists(output.path) and not self._receipt.exists():
                raise ValueError(f"{output.path} is in the way, and is not this export's to replace: move it away")
        folders = {output.path.parent for output in outputs}
        for folder in folders:
            if not lies_inside(folder, self._out):
                raise ValueError(f"{folder} leads out of {self._out} through a link: remove the link")
        publish(self._out, self._receipt, [part.to_line()])
        with writing(self._out):
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            for output in outputs:
                os.replace(output.temporary, output.path)
            for folder in folders:
                flush(folder)
        self._outputs.clear()
