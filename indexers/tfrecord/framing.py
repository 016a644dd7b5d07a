"""Compiled loops over the frames of records that are in memory."""

import numpy as np

from indexers.arena import Array, Bytes
from indexers.compiled import inline, routine
from indexers.tfrecord.crc import length_crc, masked_crc
from indexers.tfrecord.signature import FOOTER_SIZE, FRAME_SIZE, HEADER_SIZE
from indexers.words import load_le32, load_le64

SOUND, BAD_LENGTH, OTHER_LENGTH, BAD_PAYLOAD = range(4)


@inline
def _is_header(data: Bytes, at: int) -> bool:
    return bool(length_crc(data, at) == np.int64(load_le32(data, at + 8)))


@routine
def walk(data: Bytes, longest: int, bounds: Array) -> int:
    """Count the records with sound lengths that follow one another from the start and end inside `data`.

    Record k spans `bounds[k]` to `bounds[k + 1]`, so `bounds` needs `len(data) // FRAME_SIZE + 1` places.
    """
    count = at = bounds[0] = 0
    while at + FRAME_SIZE <= len(data) and _is_header(data, at):
        length = np.int64(load_le64(data, at)).item()
        if length < 0 or length > longest or length > len(data) - at - FRAME_SIZE:
            break
        at += length + FRAME_SIZE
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
