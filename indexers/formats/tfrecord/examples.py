"""A batch of Examples and SequenceExamples, checked and parsed at once. Importing this does not import numba."""

from dataclasses import dataclass

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.formats.tfrecord.wire import BYTES, FLOATS, INTEGERS, NO_KIND, SECOND, Key


def verdicts_of(data: Bytes, bounds: Array) -> Bytes:
    """What both checksums say of each record. Record r spans `bounds[r]` to `bounds[r + 1]` of `data`."""
    from indexers.formats.tfrecord.kernels import check

    verdicts = np.empty(len(bounds) - 1, np.uint8)
    check(data, bounds, verdicts)
    return verdicts


@dataclass(frozen=True)
class Lists:
    """Stored lists. `values` joins them all, and means something only if they are of the kind that was asked for."""

    kinds: Array
    counts: Array
    values: Array  # float32, int64, or for byte strings and steps the int64 (start, end) of each


def read_lists(data: Bytes, spans: Array, kind: int, *, expected: int = 0, steps: bool = False) -> Lists:
    """Parse the Features (or FeatureLists) from `spans[0]` to `spans[1]`. NO_KIND only counts their values."""
    from indexers.formats.tfrecord.kernels import fill_lists

    starts, ends = np.ascontiguousarray(spans)
    kinds, counts = np.empty((2, len(starts)), np.int64)
    while True:
        words = np.empty({BYTES: 2 * expected, INTEGERS: expected}.get(kind, 0), np.int64)
        floats = np.empty(expected if kind == FLOATS else 0, np.uint32)
        total = fill_lists(data, starts, ends, steps, kinds, counts, words, floats)
        if total <= expected or kind == NO_KIND:
            break
        expected = total
    values = floats.view(np.float32) if kind == FLOATS else words.reshape(-1, 2) if kind == BYTES else words
    return Lists(kinds, counts, values[:total])


class Examples:
    """The entries of framed records: record r spans `bounds[r]` to `bounds[r + 1]` of `data`."""

    def __init__(self, data: Bytes, bounds: Array, features_expected: int) -> None:
        from indexers.formats.tfrecord.kernels import KEY, ROW, START, list_entries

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
        """Where each value starts and ends, as int64 (keys, 2, records). An absent one is empty, as if of no kind."""
        count = len(self.broken)
        places = {key: place for place, key in enumerate(wanted)}
        origins = np.array([places.get(key, len(wanted)) for key in self.keys], np.int64) * 2 * count
        targets = origins[self.key_numbers] + self.rows
        spans = np.zeros((len(wanted) + 1) * 2 * count, np.int64)  # the last key collects what nobody wants
        spans[targets], spans[targets + count] = self.spans
        return spans.reshape(len(wanted) + 1, 2, count)[[places[key] for key in wanted]]
