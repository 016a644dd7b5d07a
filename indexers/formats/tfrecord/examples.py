"""Parsing a batch of Examples and SequenceExamples, in compiled loops over their protobuf encoding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import load_le32, load_le64
from indexers.base.jit import inline, routine
from indexers.formats.tfrecord.signature import FOOTER_SIZE, HEADER_SIZE

# Kinds of Feature.
BROKEN, NO_KIND, BYTES, FLOATS, INTEGERS = range(-1, 4)

# Rows of the table of entries, and columns of the table of keys.
ROW, KEY, START, END = range(4)
KEY_TAG, KEY_START, KEY_END, _LAST_ENTRY = range(4)

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
FIRST, SECOND, _THIRD = (number << 3 | _DELIMITED for number in (1, 2, 3))
_ONE_FLOAT = 1 << 3 | _FIXED32
_ONE_INTEGER = 1 << 3 | _VARINT
_MIXER = 0x2545F4914F6CDD1D

# Compiled loops over the protobuf encoding of Example and SequenceExample. The numbers are field numbers.
#
#     Example          {1 Features {1 entry {1 key, 2 Feature}}}
#     SequenceExample  the same, and {2 FeatureLists {1 entry {1 key, 2 FeatureList {1 Feature}}}}
#     Feature          one of {1 BytesList, 2 FloatList, 3 Int64List}, each {1 value}
#
# Unknown fields are skipped, and every length is checked against the message around it.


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
        apart = keys[key, KEY_START] - start
        if keys[key, KEY_TAG] == tag and keys[key, KEY_END] == end + apart:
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
                    keys[key, KEY_TAG], keys[key, KEY_START], keys[key, KEY_END] = map_tag, key_start, key_end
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
def _fill_lists(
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
            elif tag in (FIRST, SECOND, _THIRD):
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


# A batch of Examples, parsed at once.


class Key(NamedTuple):
    """A feature's stored name, and whether it is one of a SequenceExample's feature lists."""

    name: str
    stepped: bool


@dataclass(frozen=True)
class Lists:
    """Stored lists. `values` joins them all, and means something only if they are of the kind that was asked for."""

    kinds: Array
    counts: Array
    values: Array  # float32, int64, or for byte strings and steps the int64 (start, end) of each


def read_lists(data: Bytes, spans: Array, kind: int, *, expected: int = 0, steps: bool = False) -> Lists:
    """Parse the Features (or FeatureLists) from `spans[0]` to `spans[1]`. NO_KIND only counts their values."""
    starts, ends = np.ascontiguousarray(spans)
    kinds, counts = np.empty((2, len(starts)), np.int64)
    while True:
        words = np.empty({BYTES: 2 * expected, INTEGERS: expected}.get(kind, 0), np.int64)
        floats = np.empty(expected if kind == FLOATS else 0, np.uint32)
        total = _fill_lists(data, starts, ends, steps, kinds, counts, words, floats)
        if total <= expected or kind == NO_KIND:
            break
        expected = total
    values = floats.view(np.float32) if kind == FLOATS else words.reshape(-1, 2) if kind == BYTES else words
    return Lists(kinds, counts, values[:total])


class Examples:
    """The entries of framed records: record r spans `bounds[r]` to `bounds[r + 1]` of `data`."""

    def __init__(self, data: Bytes, bounds: Array, features_expected: int) -> None:
        self.data, self.broken = data, np.zeros(len(bounds) - 1, np.bool_)
        entry_room, key_room = min(len(self.broken) * features_expected, len(data) // 8) + 1, 64
        while True:
            entries, keys = np.empty((4, entry_room), np.int64), np.empty((key_room, 4), np.int64)
            slots = np.full(4 * key_room, -1, np.int64)
            entry_count, key_count = list_entries(data, bounds, entries, keys, slots, self.broken)
            if key_count == key_room:
                key_room *= 8
            elif entry_count == entry_room:
                entry_room *= 4
            else:
                break
        self.rows, self.key_numbers = entries[ROW, :entry_count], entries[KEY, :entry_count]
        self.spans = entries[START:, :entry_count]
        self.keys = [
            Key(str(data.data[start:end], "utf-8", "backslashreplace"), tag == SECOND)
            for tag, start, end, _ in keys[:key_count].tolist()
        ]

    def spans_of(self, wanted: list[Key]) -> Array:
        """int64 (keys, 2, records): where each value starts and ends. An absent one is empty, like one of no kind."""
        count = len(self.broken)
        places = {key: place for place, key in enumerate(wanted)}
        origins = np.array([places.get(key, len(wanted)) for key in self.keys], np.int64) * 2 * count
        targets = origins[self.key_numbers] + self.rows
        spans = np.zeros((len(wanted) + 1) * 2 * count, np.int64)  # the last key collects what nobody wants
        spans[targets], spans[targets + count] = self.spans
        return spans.reshape(len(wanted) + 1, 2, count)[[places[key] for key in wanted]]
