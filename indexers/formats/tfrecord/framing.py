"""Compiled loops over the frames of records."""

from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.crc import length_crc, masked_crc
from indexers.base.intrinsics import load_le32, load_le64
from indexers.base.jit import inline, routine
from indexers.formats.tfrecord.signature import FOOTER_SIZE, FRAME_SIZE, HEADER_SIZE
from indexers.storage.syscalls import fill

SOUND, BAD_LENGTH, OTHER_LENGTH, BAD_PAYLOAD = range(4)


@inline
def _is_header(data: Bytes, at: int) -> bool:
    return bool(length_crc(data, at) == np.int64(load_le32(data, at + 8)))


@inline
def _size_of_record(data: Bytes, at: int, room: int, longest: int) -> Any:
    """With its frame; 0 unless the length is sound, at most `longest`, and leaves the record within `room` bytes."""
    length = np.int64(load_le64(data, at))
    sound = _is_header(data, at) & (length >= 0) & (length <= longest) & (length <= room - FRAME_SIZE)
    return length + FRAME_SIZE if sound else 0


@routine
def walk(data: Bytes, longest: int, bounds: Array) -> int:
    """Count the records with sound lengths that follow one another from the start and end inside `data`.

    Record k spans `bounds[k]` to `bounds[k + 1]`, so `bounds` needs `len(data) // FRAME_SIZE + 1` places.
    """
    at: Any = np.int64(0)
    count = bounds[0] = 0
    while at + FRAME_SIZE <= len(data):
        size = _size_of_record(data, at, len(data) - at, longest)
        if size == 0:
            break
        at += size
        count += 1
        bounds[count] = at
    return count


@routine
def hop(descriptor: int, at: int, end: int, longest: int, mean: int, header: Bytes, bounds: Array) -> int:
    """Like `walk`, but from `at` in a file that ends at `end`, and reading only headers.

    It stops when `bounds` is full, or when its records average less than `mean` bytes.
    """
    start: Any = np.int64(0)
    count, bounds[0] = 0, at
    while count + 1 < len(bounds) and at - bounds[0] >= mean * count:
        if fill(descriptor, at, header, start, len(header)):
            at += _size_of_record(header, start, end - at, longest)
        if at == bounds[count]:
            break
        count += 1
        bounds[count] = at
    return count


@routine
def find_header(data: Bytes) -> int:
    """Where the first sound length lies, or -1."""
    for at in range(len(data) - HEADER_SIZE + 1):
        if _is_header(data, at):
            return at
    return -1


@routine
def check(data: Bytes, bounds: Array, verdicts: Bytes) -> None:
    """Judge both checksums of each record. Every span of `bounds` is inside `data`, and at least FRAME_SIZE long."""
    for row in range(len(verdicts)):
        start, footer = bounds[row], bounds[row + 1] - FOOTER_SIZE
        if not _is_header(data, start):
            verdicts[row] = BAD_LENGTH
        elif np.int64(load_le64(data, start)) != footer - start - HEADER_SIZE:
            verdicts[row] = OTHER_LENGTH
        elif masked_crc(data, start + HEADER_SIZE, footer) != np.int64(load_le32(data, footer)):
            verdicts[row] = BAD_PAYLOAD
        else:
            verdicts[row] = SOUND


def verdicts_of(data: Bytes, bounds: Array) -> Bytes:
    verdicts = np.empty(len(bounds) - 1, np.uint8)
    check(data, bounds, verdicts)
    return verdicts
