"""Compiled loops over the frames of records, and over the protobuf encoding that `wire` describes.

Unknown fields are skipped, and every length is checked against the message around it.
"""

from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.crc import length_crc, masked_crc
from indexers.base.intrinsics import load_le32, load_le64
from indexers.base.jit import inline, routine
from indexers.formats.tfrecord.signature import FOOTER_SIZE, FRAME_SIZE, HEADER_SIZE
from indexers.formats.tfrecord.wire import (
    BAD_LENGTH,
    BAD_PAYLOAD,
    BROKEN,
    BYTES,
    FIRST,
    FLOATS,
    NO_KIND,
    OTHER_LENGTH,
    SECOND,
    SOUND,
    THIRD,
)
from indexers.storage.syscalls import fill

# Rows of the table of entries, and columns of the table of keys.
ROW, KEY, START, END = range(4)
_KEY_TAG, _KEY_START, _KEY_END, _LAST_ENTRY = range(4)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_ONE_FLOAT = 1 << 3 | _FIXED32
_ONE_INTEGER = 1 << 3 | _VARINT
_MIXER = 0x2545F4914F6CDD1D


@inline
def _is_header(data: Bytes, at: int) -> bool:
    return bool(length_crc(data, at) == np.int64(load_le32(data, at + 8)))


@inline
def _size_of_record(data: Bytes, at: int, room: int, longest: int) -> Any:
    """A record's size with its frame, or 0 unless its length is sound, at most `longest`, and within `room`."""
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
def hop(descriptor: int, count: int, end: int, longest: int, mean: int, header: Bytes, bounds: Array) -> int:
    """Count records as `walk` does, but in a file that ends at `end`, and reading only their headers.

    `bounds` holds `count` records already. It stops when that is full, or they average less than `mean` bytes.
    """
    start: Any = np.int64(0)
    at = bounds[count]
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


@inline
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The value and where it stops, which is past `end` if it is broken."""
    value = shift = 0
    while at < end and shift < 70:
        byte: Any = np.int64(data[np.uint64(at)])
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
        shift += 7
    return 0, end + 1


@inline
def _field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or BROKEN, and the span of its value."""
    tag, start = _varint(data, at, end)
    encoding, size = tag & 7, -1
    if encoding in (_DELIMITED, _VARINT):
        size, after = _varint(data, start, end)
        if encoding == _DELIMITED:
            start = after
        else:
            size = after - start
    elif encoding == _FIXED32:
        size = 4
    elif encoding == _FIXED64:
        size = 8
    if tag < 8 or size < 0 or size > end - start:
        return BROKEN, end, end
    return tag, start, start + size


@inline
def _word_before(data: Bytes, end: int, start: int) -> Any:
    """Up to 8 bytes of a key. The load reaches backwards, where a record's header keeps it inside `data`."""
    word = np.int64(load_le64(data, end - 8))
    return word if end - start >= 8 else word >> 8 * (8 - (end - start))


@inline
def _slot_of(data: Bytes, tag: int, start: int, end: int, keys: Array, slots: Array) -> int:
    """Where a key is, or belongs, in the hash table."""
    mixed, at = tag, end
    while at > start:
        mixed = (mixed ^ mixed >> 29 ^ _word_before(data, at, start)) * _MIXER
        at -= 8
    slot = (mixed ^ mixed >> 32) * _MIXER >> 32
    while True:
        slot = (slot + 1) & (len(slots) - 1)
        key = slots[slot]
        if key < 0:
            return slot
        apart = keys[key, _KEY_START] - start
        if keys[key, _KEY_TAG] == tag and keys[key, _KEY_END] == end + apart:
            at = end
            while at > start and _word_before(data, at, start) == _word_before(data, at + apart, start + apart):
                at -= 8
            if at <= start:
                return slot


@routine
def list_entries(
    data: Bytes, bounds: Array, entries: Array, keys: Array, slots: Array, broken: Array
) -> tuple[int, int]:
    """List the entries of framed records, and their distinct keys. Of a record's equal keys the last one counts.

    `slots` is all -1, a power of two long and longer than `keys`. `broken` is all False, and is set for each record
    that is no Example. Gives the counts of entries and keys, and stops when either table is full.
    """
    entry_count = key_count = 0
    for row in range(len(broken)):
        at, end = bounds[row] + HEADER_SIZE, bounds[row + 1] - FOOTER_SIZE
        first_entry, foreign = entry_count, False
        while at < end:
            map_tag, in_map, at = _field(data, at, end)
            if map_tag != FIRST and map_tag != SECOND:
                foreign, in_map = True, at
                broken[row] |= map_tag == BROKEN
            while in_map < at:
                tag, in_entry, in_map = _field(data, in_map, at)
                if tag != FIRST:
                    foreign = True
                    broken[row] |= tag == BROKEN
                    continue
                key_start = key_end = value_start = value_end = in_entry
                while in_entry < in_map:
                    tag, start, in_entry = _field(data, in_entry, in_map)
                    if tag == FIRST:
                        key_start, key_end = start, in_entry
                    elif tag == SECOND and value_start == value_end:
                        value_start, value_end = start, in_entry
                    elif tag in (SECOND, BROKEN):  # TensorFlow refuses a value in two parts too
                        broken[row] = True
                if entry_count == entries.shape[1] or key_count == len(keys):
                    return entry_count, key_count
                slot = _slot_of(data, map_tag, key_start, key_end, keys, slots)
                key = slots[slot]
                if key < 0:
                    key = slots[slot] = key_count
                    key_count += 1
                    keys[key, _KEY_TAG], keys[key, _KEY_START], keys[key, _KEY_END] = map_tag, key_start, key_end
                    keys[key, _LAST_ENTRY] = -1
                if keys[key, _LAST_ENTRY] < first_entry:
                    keys[key, _LAST_ENTRY] = entry_count
                    entry_count += 1
                entry = keys[key, _LAST_ENTRY]
                entries[ROW, entry], entries[KEY, entry] = row, key
                entries[START, entry], entries[END, entry] = value_start, value_end
        # Nearly any other message parses as an Example without features.
        broken[row] |= foreign and entry_count == first_entry
    return entry_count, key_count


@inline
def _add_numbers(data: Bytes, at: int, end: int, kind: int, count: int, words: Array, floats: Array) -> int:
    """Store a run of numbers from place `count` on, as far as there is room. Gives the new count, or BROKEN."""
    if kind == FLOATS:
        run = (end - at) >> 2
        if count + run <= len(floats):
            for place in range(run):
                floats[np.uint64(count + place)] = load_le32(data, at + 4 * place)
        return BROKEN if (end - at) & 3 else count + run
    while at < end:
        value, at = _varint(data, at, end)
        if count < len(words):
            words[count] = value
        count += 1
    return BROKEN if at > end else count


@routine
def fill_lists(
    data: Bytes, starts: Array, ends: Array, steps: bool, kinds: Array, counts: Array, words: Array, floats: Array
) -> Any:
    """Find the kind and count of values of each Feature (with `steps`, of each FeatureList), and give the total.

    As far as there is room, value v of the total goes to `words[v]` if it is an integer, to `floats[v]` as bits, and
    to `words[2 * v]` and the next as its span if it is a byte string or a step.
    """
    total: Any = np.int64(0)  # with a literal, the helpers would be compiled twice
    for row in range(len(starts)):
        at, end, first = starts[row], ends[row], total
        kind: Any = np.int64(NO_KIND)
        while at < end and kind != BROKEN:
            if steps:
                tag, in_list, at = FIRST, at, end
            else:
                tag, in_list, at = _field(data, at, end)
            if tag == BROKEN:
                kind = BROKEN
            elif tag in (FIRST, SECOND, THIRD):
                if kind != tag >> 3:  # the last kind counts, and lists of one kind join
                    kind, total = tag >> 3, first
                while in_list < at and total != BROKEN:
                    tag, start, in_list = _field(data, in_list, at)
                    if tag == BROKEN:
                        total = BROKEN
                    elif kind != BYTES:
                        if tag == FIRST or tag == (_ONE_FLOAT if kind == FLOATS else _ONE_INTEGER):
                            total = _add_numbers(data, start, in_list, kind, total, words, floats)
                    elif tag == FIRST:
                        if 2 * total + 1 < len(words):
                            words[2 * total], words[2 * total + 1] = start, in_list
                        total += 1
                if total == BROKEN:
                    kind = BROKEN
        if kind == BROKEN:
            total = first
        kinds[row], counts[row] = kind, total - first
    return total
