"""GZIP, ZLIB and bzip2 streams that wrap a whole file, or a member of an archive."""

import bz2
import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from indexers.base.errors import DataError
from indexers.storage.files import File

_INPUT_BYTES, _OUTPUT_BYTES = 2**16, 2**20
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "GZIP": lambda: zlib.decompressobj(31),
    "ZLIB": zlib.decompressobj,
    "bzip2": bz2.BZ2Decompressor,
    "deflate": lambda: zlib.decompressobj(-zlib.MAX_WBITS),  # which has no signature: a zip archive tells of it
}


class BrokenStream(DataError):
    """A stream that is damaged or cut. The first `checked` bytes of its output are known to be right."""

    checked = 0


def compression_of(head: bytes) -> str | None:
    """The name of the compression that a file's first bytes show, if any."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    if len(head) >= 2 and head[0] & 0x8F == 8 and not head[1] & 0x20 and int.from_bytes(head[:2]) % 31 == 0:
        return "ZLIB"
    return None


def expanded_head(file: File, compression: str, nbytes: int) -> bytes:
    """The first bytes of the content. Damage after them is left for the whole expansion to find."""
    head = b""
    try:
        for piece in expand(file, compression, nbytes):
            head += piece
            if len(head) >= nbytes:
                break
    except BrokenStream:
        if not head:
            raise
    return head[:nbytes]


def expand(file: File, compression: str, piece_bytes: int = _OUTPUT_BYTES) -> Iterator[bytes]:
    """The content of all streams in the file, in pieces of bounded size."""
    offset = total = 0
    data = b""
    while True:
        stream, checked, crc = _DECOMPRESSORS[compression](), total, 0
        while not stream.eof:
            before = None if compression == "bzip2" else stream.copy()
            try:
                piece, data = stream.decompress(data, piece_bytes), getattr(stream, "unconsumed_tail", b"")
            except (zlib.error, OSError) as error:
                if before:
                    yield from _output_before_fault(before, data)
                reason = str(error).rpartition(": ")[2].lower()
                cause = f"the {compression} stream is damaged before byte {offset:,} ({reason})"
                raise _broken(file, cause, checked) from error
            if piece:
                total, crc = total + len(piece), zlib.crc32(piece, crc)
                yield piece
            elif not stream.eof and not data:
                data = file.read(offset, _INPUT_BYTES)
                offset += len(data)
                if data:
                    continue
                if compression == "GZIP" and _lacks_only_trailer(stream, crc, total - checked):
                    return
                cause = f"the {compression} stream is cut: it ends early, after {file.size:,} bytes"
                raise _broken(file, cause, total)
        data = stream.unused_data.lstrip(b"\0")  # tapes and some writers pad with zeros
        while not data and offset < file.size:
            data = file.read(offset, _INPUT_BYTES).lstrip(b"\0")
            offset = min(offset + _INPUT_BYTES, file.size)
        if not data:
            return


def _output_before_fault(stream: Any, data: bytes) -> Iterator[bytes]:
    """What a call that failed would have given first. Its input is fed again a byte at a time."""
    with contextlib.suppress(zlib.error):
        for at in range(len(data)):
            yield stream.decompress(data[at : at + 1])


def _lacks_only_trailer(stream: Any, crc: int, nbytes: int) -> bool:
    """Whether all is there but the trailer, as after a writer was flushed and never closed. TensorFlow reads that."""
    trailer = struct.pack("<II", crc, nbytes % 2**32)
    for present in range(len(trailer)):
        trial = stream.copy()
        with contextlib.suppress(zlib.error):
            if not trial.decompress(trailer[present:]) and trial.eof:
                return True
    return False


def _broken(file: File, cause: str, checked: int) -> BrokenStream:
    advice = 'Copy the file again, or open it with on_error="skip" to keep what is sound.'
    error = BrokenStream(cause, path=file.path, advice=advice)
    error.checked = checked
    return error
