"""Indexing one shard, and learning the schema from its records.

The scan's numbers are the offset of each record, then the end of the last. Its layout holds "features" (the schema),
"sampled" (whether the schema comes from only some records) and "gaps": for each stretch that a salvaging scan left
out, the count of records before it and the offset at which it starts. A few large records need no compiled code.
"""

import functools
import itertools
import os

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import DataError
from indexers.base.limits import RECORD_BYTES
from indexers.codecs.pictures.headers import describe_picture
from indexers.contract import Scan
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.examples import Examples, read_lists, verdicts_of
from indexers.formats.tfrecord.schema import VARIES, Content, Schema, Seen, note, to_json
from indexers.formats.tfrecord.signature import (
    FOOTER_SIZE,
    FRAME_SIZE,
    HEADER_SIZE,
    is_header,
    length_in,
    masked_crc,
    true_length,
)
from indexers.formats.tfrecord.tensor import parse_tensor
from indexers.formats.tfrecord.wire import Key
from indexers.storage.files import File

_MAX_FEATURES = 2**16  # past this, the keys are data
_STRINGS_OPENED = 8  # of each feature, to see whether they are pictures or tensors

WINDOW = 2**20
SMALL_RECORD = 2**13  # up to this mean size, hopping from header to header would save little reading

# The schema comes from the first windows, one in some after those and the last, and a sample of what was hopped over.
FIRST_WINDOWS, _WINDOW_STRIDE = 32, 16
SAMPLE_BYTES = 2**22

_ADVICE = 'Copy or download the file again, or open it with on_error="skip" to use its sound records.'


class Survey:
    """What some records hold. Damaged ones are passed over here, and named when they are read."""

    def __init__(self) -> None:
        self._schema: Schema = {}
        self._contents: dict[Key, list[Content]] = {}
        self._examples = self._others = 0

    def schema(self) -> Schema:
        """What was seen of each feature. It is empty unless most records are Examples."""
        if self._others > self._examples:
            return {}
        return {key: seen._replace(content=_verdict(self._contents.get(key, []))) for key, seen in self._schema.items()}

    def add(self, data: Bytes, bounds: Array) -> None:
        """Take in framed records: record r spans `bounds[r]` to `bounds[r + 1]` of `data`."""
        examples = Examples(data, bounds, len(self._schema) + 1)
        intact = verdicts_of(data, bounds) == wire.SOUND
        sound = intact & ~examples.broken
        self._examples += int(np.count_nonzero(sound))
        self._others += int(np.count_nonzero(intact & examples.broken))
        keys, numbers, spans = examples.keys, examples.key_numbers, examples.spans
        if not sound.all():
            kept = sound[examples.rows]
            numbers, spans = numbers[kept], spans[:, kept]
        if any(key.stepped for key in keys):
            numbers, spans = self._open_steps(data, keys, numbers, spans)
        lists = read_lists(data, spans, wire.NO_KIND)
        self._note_lists(keys, numbers, lists.kinds, lists.counts)
        self._open_strings(data, keys, numbers, spans, (lists.kinds == wire.BYTES) & (lists.counts == 1))

    def add_large(self, data: Bytes, bounds: Array) -> None:
        """Do as `add` does, but in Python if the records allow it."""
        records = [data.data[start:end] for start, end in itertools.pairwise(bounds.tolist())]
        try:
            examples = [wire.outline(record[HEADER_SIZE:-FOOTER_SIZE]) for record in records if _is_intact(record)]
        except wire.Declined:
            self.add(data, bounds)
            return
        self._examples += len(examples)
        numbers: dict[Key, int] = {}
        lists = []
        for key, features in (entry for example in examples for entry in example.items()):
            if key.stepped:
                self._note(key, Seen(steps=len(features) or VARIES))
            lists += [(numbers.setdefault(key, len(numbers)), one.kind, one.length) for one in features]
        self._note_lists(list(numbers), *np.array(lists, np.int64).reshape(-1, 3).T)
        for key, features in (entry for example in examples for entry in example.items()):
            if self._room(key) and features[0].string:
                self._contents.setdefault(key, []).append(_content(features[0].string.tobytes()))

    def _note_lists(self, keys: list[Key], numbers: Array, kinds: Array, counts: Array) -> None:
        for number, kind, count in _distinct(numbers, kinds, counts):
            self._note(keys[number], Seen(kind, count, empty=kind != wire.NO_KIND and count == 0))

    def _note(self, key: Key, seen: Seen) -> None:
        if key in self._schema or len(self._schema) < _MAX_FEATURES:
            note(self._schema, key, seen)

    def _open_steps(self, data: Bytes, keys: list[Key], numbers: Array, spans: Array) -> tuple[Array, Array]:
        """Put the Features of each FeatureList in its place."""
        stepped = np.array([key.stepped for key in keys])[numbers]
        steps = read_lists(data, spans[:, stepped], wire.BYTES, steps=True)
        for number, _, count in _distinct(numbers[stepped], steps.kinds, steps.counts):
            self._note(keys[number], Seen(steps=count or VARIES))
        step_numbers = numbers[stepped].repeat(steps.counts)
        return np.concatenate([numbers[~stepped], step_numbers]), np.hstack([spans[:, ~stepped], steps.values.T])

    def _open_strings(self, data: Bytes, keys: list[Key], numbers: Array, spans: Array, single: Array) -> None:
        room = np.array([self._room(key) for key in keys], np.int64)
        if not room.any():
            return
        places = np.flatnonzero(single & (room[numbers] > 0))
        strings = read_lists(data, spans[:, places], wire.BYTES, expected=len(places)).values
        filled = strings[:, 1] > strings[:, 0]
        numbers, strings = numbers[places][filled], strings[filled]
        order = numbers.argsort(kind="stable")
        ranks = np.arange(len(order)) - numbers[order].searchsorted(numbers[order])
        for place in order[ranks < room[numbers[order]]].tolist():
            start, end = strings[place]
            self._contents.setdefault(keys[numbers[place]], []).append(_content(data[start:end].tobytes()))

    def _room(self, key: Key) -> int:
        """How many more of a feature's strings to open."""
        wanted = not key.stepped and self._schema.get(key, Seen()).kind == wire.BYTES
        return _STRINGS_OPENED - len(self._contents.get(key, [])) if wanted else 0


def _is_intact(record: memoryview) -> bool:
    header = record[:HEADER_SIZE].tobytes()
    framed = is_header(header) and length_in(header) + FRAME_SIZE == len(record)
    return framed and masked_crc(record[HEADER_SIZE:-FOOTER_SIZE]) == record[-FOOTER_SIZE:]


def _distinct(numbers: Array, kinds: Array, counts: Array) -> list[tuple[int, int, int]]:
    """Each (key number, kind, count) that occurs among sound lists; where kinds differ, the commonest comes first."""
    base = int(counts.max(initial=0)) + 1
    codes, times = np.unique((numbers * base + counts) * 8 + (kinds - wire.BROKEN), return_counts=True)
    found = [divmod(code, 8) for code in codes[(-times).argsort(kind="stable")].tolist()]
    return [(rest // base, kind + wire.BROKEN, rest % base) for rest, kind in found if kind]


def _content(string: bytes) -> Content:
    if picture := describe_picture(string):
        return Content("picture", picture.dtype.name, picture.shape)
    try:
        array = parse_tensor(string)
    except DataError:
        return Content("bytes")
    return Content("tensor", array.dtype.name, array.shape)


def _verdict(contents: list[Content]) -> Content | None:
    """What a feature's strings are. Pictures must be at least half, since other bytes may match a signature."""
    if 2 * sum(content.encoding == "picture" for content in contents) < len(contents):
        contents = [Content("bytes") if content.encoding == "picture" else content for content in contents]
    commonest_first = sorted(contents, key=contents.count, reverse=True)
    return functools.reduce(Content.merged, commonest_first) if contents else None


def spread(count: int, nbytes: int, budget: int) -> Array:
    """Evenly spaced places among `count` records of `nbytes` in all: as many as `budget` bytes hold, and both ends."""
    chosen = min(count, max(2, count * budget // max(1, nbytes)))
    return np.arange(chosen, dtype=np.int64) * (count - 1) // max(1, chosen - 1)


def scan_shard(file: File, salvage: bool) -> Scan:
    return _Scanner(file).scan(salvage)


class _Scanner:
    def __init__(self, file: File) -> None:
        self._file, self._longest = file, min(RECORD_BYTES.value, file.size)
        self._window = np.empty(min(WINDOW, file.size), np.uint8)
        self._bounds = np.empty(len(self._window) // FRAME_SIZE + 1, np.int64)
        self._survey = Survey()
        self._offsets: list[Array] = []
        self._hopped: list[Array] = []  # offsets and sizes
        self._gaps: list[list[int]] = []
        self._count = self._windows = self._taken = 0
        self._sampled = False

    def scan(self, salvage: bool) -> Scan:
        offset, damage = 0, []
        self._file.will_read_through()
        while offset < self._file.size:
            header = self._file.read(offset, HEADER_SIZE)
            if error := self._fault(offset, header):
                if not salvage:
                    raise error
                damage.append(error)
                self._gaps.append([self._count, offset])
                offset = self._next_record(offset, header)
                continue
            size = length_in(header) + FRAME_SIZE
            if self._file.descriptor < 0:  # an object, which is streamed: a hop would be a request
                bounds = self._walk(offset) if size <= WINDOW else self._take(offset, size)
            else:
                small = size <= WINDOW and offset + size <= SMALL_RECORD * (self._count + 1)
                bounds = self._walk(offset) if small else self._hop(offset)
            if len(bounds) == 1:
                raise DataError("the file changed while it was indexed", path=self._file.path, advice="Try again.")
            self._offsets.append(bounds[:-1])
            self._count += len(bounds) - 1
            offset = int(bounds[-1])
        if self._hopped:
            self._sample(np.concatenate(self._hopped))
        offsets = np.concatenate([*self._offsets, [self._file.size]])
        layout = {"features": to_json(self._survey.schema()), "sampled": self._sampled, "gaps": self._gaps}
        return Scan(layout, offsets, tuple(damage))

    def _fault(self, offset: int, header: bytes) -> DataError | None:
        path, place = self._file.path, f"record {self._count + len(self._gaps)}"
        length = length_in(header)
        if len(header) < HEADER_SIZE:
            cause = f"the file is cut short: expected at least {offset + FRAME_SIZE:,} bytes, found {self._file.size:,}"
        elif not is_header(header):
            cause = f"the length at byte {offset:,} fails its checksum (CRC)"
        elif (end := offset + length + FRAME_SIZE) > self._file.size:
            cause = f"the file is cut short: expected at least {end:,} bytes, found {self._file.size:,}"
        else:
            if length > self._longest:  # not damage, so never skipped
                RECORD_BYTES.check(length, path=path, place=place)
            return None
        return DataError(cause, path=path, place=place, advice=_ADVICE)

    def _walk(self, offset: int) -> Array:
        """The bounds of a window of records."""
        from indexers.formats.tfrecord.kernels import walk

        data = self._window[: self._file.size - offset]
        self._file.read_into(offset, data)
        bounds = self._bounds[: walk(data, self._longest, self._bounds) + 1]
        is_last = offset + len(data) == self._file.size
        if self._windows < FIRST_WINDOWS or self._windows % _WINDOW_STRIDE == 0 or is_last:
            self._survey.add(data, bounds)
        else:
            self._sampled = True
        self._windows += 1
        return bounds + offset

    def _hop(self, offset: int) -> Array:
        """The bounds of some records whose payloads are not read."""
        file, found = self._file, self._hop_in_python(offset)
        count, self._bounds[: len(found)] = len(found) - 1, found
        if wire.ALLOWANCE.steps < 0:
            from indexers.formats.tfrecord.kernels import hop

            header = self._window[:HEADER_SIZE]
            count = hop(file.descriptor, count, file.size, self._longest, SMALL_RECORD, header, self._bounds)
        bounds = self._bounds[: count + 1].copy()
        self._hopped.append(np.column_stack([bounds[:-1], np.diff(bounds)]))
        return bounds

    def _hop_in_python(self, offset: int) -> list[int]:
        """The bounds that `kernels.hop` would find, or the first of them once the allowance is spent."""
        file, bounds, at = self._file, [offset], offset
        for count in range(len(self._bounds) - 1):
            if at - offset < SMALL_RECORD * count or not wire.ALLOWANCE.spend():
                break
            try:
                header = os.pread(file.descriptor, HEADER_SIZE, at)
            except OSError:  # `scan` reads this header again, and names the cause
                break
            length = length_in(header)
            at += length + FRAME_SIZE
            if not is_header(header) or length > self._longest or at > file.size:
                break
            bounds.append(at)
        return bounds

    def _take(self, offset: int, size: int) -> Array:
        """The bounds of a large record of an object. It is sampled in passing, so as to fetch nothing twice."""
        if self._taken * self._file.size <= SAMPLE_BYTES * offset or offset + size == self._file.size:
            self._file.read_into(offset, data := np.empty(size, np.uint8))
            self._survey.add_large(data, np.array([0, size]))
            self._taken += size
        else:
            self._sampled = True
        return np.array([offset, offset + size])

    def _next_record(self, offset: int, header: bytes) -> int:
        """Where to go on after a bad record."""
        from indexers.formats.tfrecord.kernels import find_header

        # A known length is better than a search, which would take records inside a payload for the file's own.
        if (length := true_length(header)) is not None:
            return offset + length + FRAME_SIZE
        offset += 1
        while offset + HEADER_SIZE <= self._file.size:
            data = self._window[: self._file.size - offset]
            self._file.read_into(offset, data)
            if (found := find_header(data)) >= 0:
                return offset + found
            offset += len(data) - HEADER_SIZE + 1
        return self._file.size

    def _sample(self, hopped: Array) -> None:
        chosen = hopped[spread(len(hopped), int(hopped[:, 1].sum()), SAMPLE_BYTES)]
        bounds = np.concatenate([[0], chosen[:, 1].cumsum()])
        data = np.empty(bounds[-1], np.uint8)
        for (offset, size), start in zip(chosen.tolist(), bounds.tolist(), strict=False):
            self._file.read_into(offset, data[start : start + size])
        self._survey.add_large(data, bounds)
        self._sampled |= len(chosen) < len(hopped)
