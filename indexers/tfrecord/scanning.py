"""Index one shard.

The scan's numbers are the offset of each record, then the end of the last. Its layout holds "features" (the schema),
"sampled" (whether the schema comes from only some records) and "gaps": for each stretch that a salvaging scan left
out, the count of records before it and the offset at which it starts.
"""

import numpy as np

from indexers.access.files import File
from indexers.arena import Array
from indexers.errors import DataError
from indexers.limits import RECORD_BYTES
from indexers.table import Scan
from indexers.tfrecord import framing
from indexers.tfrecord.schema import to_json
from indexers.tfrecord.signature import FRAME_SIZE, HEADER_SIZE, is_header, length_in, true_length
from indexers.tfrecord.survey import Survey, spread

WINDOW = 2**20
SMALL_RECORD = 2**13  # up to this mean size, hopping from header to header would save little reading

# The schema comes from the first windows, one in some after those and the last, and a sample of what was hopped over.
FIRST_WINDOWS, WINDOW_STRIDE = 32, 16
SAMPLE_BYTES = 2**22

_ADVICE = 'Fetch or write the file again, or pass on_error="skip" to use its sound records.'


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
        data = self._window[: self._file.size - offset]
        self._file.read_into(offset, data)
        bounds = self._bounds[: framing.walk(data, self._longest, self._bounds) + 1]
        if self._windows < FIRST_WINDOWS or self._windows % WINDOW_STRIDE == 0 or offset + len(data) == self._file.size:
            self._survey.add(data, bounds)
        else:
            self._sampled = True
        self._windows += 1
        return bounds + offset

    def _hop(self, offset: int) -> Array:
        """The bounds of some records whose payloads are not read."""
        file, header = self._file, self._window[:HEADER_SIZE]
        count = framing.hop(file.descriptor, offset, file.size, self._longest, SMALL_RECORD, header, self._bounds)
        bounds = self._bounds[: count + 1].copy()
        self._hopped.append(np.column_stack([bounds[:-1], np.diff(bounds)]))
        return bounds

    def _take(self, offset: int, size: int) -> Array:
        """The bounds of a large record of an object. It is sampled in passing, so as to fetch nothing twice."""
        if self._taken * self._file.size <= SAMPLE_BYTES * offset or offset + size == self._file.size:
            self._file.read_into(offset, data := np.empty(size, np.uint8))
            self._survey.add(data, np.array([0, size]))
            self._taken += size
        else:
            self._sampled = True
        return np.array([offset, offset + size])

    def _next_record(self, offset: int, header: bytes) -> int:
        """Where to go on after a bad record."""
        # A known length is better than a search, which would take records inside a payload for the file's own.
        if (length := true_length(header)) is not None:
            return offset + length + FRAME_SIZE
        offset += 1
        while offset + HEADER_SIZE <= self._file.size:
            data = self._window[: self._file.size - offset]
            self._file.read_into(offset, data)
            if (found := framing.find_header(data)) >= 0:
                return offset + found
            offset += len(data) - HEADER_SIZE + 1
        return self._file.size

    def _sample(self, hopped: Array) -> None:
        chosen = hopped[spread(len(hopped), int(hopped[:, 1].sum()), SAMPLE_BYTES)]
        bounds = np.concatenate([[0], chosen[:, 1].cumsum()])
        data = np.empty(bounds[-1], np.uint8)
        for (offset, size), start in zip(chosen.tolist(), bounds.tolist(), strict=False):
            self._file.read_into(offset, data[start : start + size])
        self._survey.add(data, bounds)
        self._sampled |= len(chosen) < len(hopped)
