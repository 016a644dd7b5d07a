"""Decoding regions of many JPEGs in one call, which does not hold the GIL.

It stops below the region, runs the inverse DCT only inside it, and skips what lies above and left of it if the picture
has seek points. A picture in which it finds anything unusual or damaged is left to libjpeg.
"""

import threading
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from indexers.base.arena import Arena, Array, Bytes, address_of, aligned_bytes
from indexers.base.background import Compilation
from indexers.base.jit import brief, inline
from indexers.codecs.jpeg.colour import MARGIN, RUN
from indexers.codecs.jpeg.entropy import LANES, OVERRUN_BYTES, STATE, prepare
from indexers.codecs.jpeg.lanes import LANE, PICTURE, TASK, decode_tasks
from indexers.storage.syscalls import int64

_AROUND_REGION = 32  # pixels that whole MCUs add to a region along one axis, at most
_MOST_KEPT_BYTES = 2**28  # of scratch memory, by a thread. Only the pages that it writes take room


class Strings(Protocol):
    """Byte strings: number k is `data[starts[k] : starts[k] + sizes[k]]`."""

    @property
    def data(self) -> Bytes: ...
    @property
    def starts(self) -> Array: ...
    @property
    def sizes(self) -> Array: ...


@dataclass(frozen=True)
class Notes:
    """New entries of seek points, as Strings. An entry is empty where none was noted."""

    data: Bytes
    starts: Array
    sizes: Array


@dataclass(frozen=True)
class Decoded:
    """What `decode` gives. Each array has a row for each region.

    rasters: a table for `Rasters`. The address is 0 where the picture is unusual or damaged, and so left to libjpeg.
    used_entry: whether decoding started from the picture's seek points.
    notes: the new entries of seek points.
    was_tried: False if all pictures were left because the decoder is still being compiled.
    """

    rasters: Array
    used_entry: Array
    notes: Notes
    was_tried: bool
    _regions: Array
    _memory: Bytes

    def pixels(self, k: int) -> Array:
        """A region that was decoded, as an array of shape (height, width, channels)."""
        address, *strides = self.rasters[k].tolist()
        shape = (*self._regions[k, 2:].tolist(), strides[1])
        return np.ndarray(shape, np.uint8, self._memory, address - address_of(self._memory), strides)


class _Scratch(threading.local):
    """A thread's working memory. It is not in the caller's arena, all of which a GPU back end sends to its device."""

    def __init__(self) -> None:
        self.state = aligned_bytes(STATE.itemsize).view(STATE)
        self.lanes, self.pictures = np.zeros(LANES, LANE), np.zeros(LANES, PICTURE)
        self._kept: Bytes = np.empty(0, np.uint8)
        prepare(self.state)

    def take(self, nbytes: int) -> Bytes:
        if nbytes > _MOST_KEPT_BYTES:
            return np.empty(nbytes, np.uint8)
        if nbytes > len(self._kept):
            self._kept = np.empty(nbytes + nbytes // 4, np.uint8)
        return self._kept[:nbytes]


_NOTHING = Notes(np.zeros(0, np.uint8), np.zeros(0, np.int64), np.zeros(0, np.int64))
_scratch = _Scratch()
_compilation = Compilation(decode_tasks, f"import {__name__} as decoder; decoder.compile_now()")


def decode(
    pictures: Strings,
    rows: Array,
    regions: Array,
    arena: Arena,
    *,
    channels: int = 3,
    factors: Array | int = 1,
    entries: Strings | None = None,
    rooms: Array | int = 0,
    wait: bool = False,
) -> Decoded:
    """Decode `regions[k]` of picture `rows[k]` into the arena. The pictures may be any bytes.

    factors: 1, 2, 4 or 8. The picture is decoded so many times smaller, and its region refers to that size.
    entries: the seek points of each of `pictures`. An entry that is empty, stale or damaged is not used.
    rooms: for each region, the most bytes that a new entry may take. A picture that has no entry to use is then read to
        its end, and gets as many points as fit, if that is one for each row of MCUs or more. Its region may be empty.
    wait: for the compiler, on first use. Otherwise every picture is left while another process compiles.
    """
    tasks, rasters = np.zeros(len(rows), TASK), np.zeros((len(rows), 4), np.int64)
    out = notes = _NOTHING.data
    if was_tried := wait or not _compilation.is_under_way():
        tasks["factor"], tasks["room"] = factors, rooms
        strings = *unpacked(pictures), *unpacked(_NOTHING if entries is None else entries)
        needs = _plan_tasks(*strings, _plain(rows), _plain(regions), channels, tasks, rasters)
        out_bytes, note_bytes, stream_bytes, plane_bytes = needs
        out, notes = arena.take(out_bytes), np.empty(note_bytes, np.uint8)
        scratch = _scratch.take(LANES * stream_bytes + min(len(rows), LANES) * plane_bytes)
        streams, planes = scratch[: LANES * stream_bytes], scratch[LANES * stream_bytes :]
        own, order = (_scratch.state, _scratch.lanes, _scratch.pictures), tasks["rank"].argsort()
        decode_tasks(*own, tasks, order, channels, streams, stream_bytes, planes, plane_bytes, notes, out)
        rasters[:, 0] = tasks["pixels_address"]
    noted = Notes(notes, tasks["note_at"], tasks["noted_bytes"])
    return Decoded(rasters, tasks["used_entry"], noted, was_tried, regions, out)


def find_points(pictures: Strings, rows: Array, rooms: Array) -> Notes:
    """An entry for each of these pictures that is sound to its end, of at most `rooms[k]` bytes."""
    return decode(pictures, rows, np.zeros((len(rows), 4), np.int64), Arena(), rooms=rooms, wait=True).notes


def compile_now() -> None:
    """Put the decoder's kernels into the cache."""
    find_points(_NOTHING, _NOTHING.starts, _NOTHING.sizes)


def least_room(height: Any) -> Any:
    """Enough room for an entry of any picture of this height, or of each of an array of them."""
    return 24 + 8 * -(-height // 8)


def _plain(numbers: Array) -> Array:
    """Numbers as contiguous int64, the one type of array that the kernels are compiled for."""
    return np.ascontiguousarray(numbers, np.int64)


def unpacked(strings: Strings) -> tuple[Bytes, Array, Array]:
    """Strings as compiled code takes them."""
    return strings.data, _plain(strings.starts), _plain(strings.sizes)


@inline
def span_of(data: Bytes, starts: Array, sizes: Array, row: int) -> tuple[int, int]:
    """A string's address and size. One that does not lie in the data is empty."""
    if 0 <= row < min(len(starts), len(sizes)) and starts[row] >= 0 and 0 <= sizes[row] <= len(data) - starts[row]:
        return int64(data.ctypes.data) + starts[row], sizes[row]
    return 0, 0


@brief
def _plan_tasks(
    data: Bytes,
    starts: Array,
    sizes: Array,
    entries: Bytes,
    entry_starts: Array,
    entry_sizes: Array,
    rows: Array,
    regions: Array,
    channels: int,
    tasks: Array,
    rasters: Array,
) -> tuple[int, int, int, int]:
    """Fill in the tasks and the rasters' strides. Give the bytes for all pixels, all notes, a stream and a picture."""
    out_bytes = note_bytes = longest = largest = 0
    for k in range(len(tasks)):
        task, height, width = tasks[k], regions[k, 2], regions[k, 3]
        task.address, task.nbytes = span_of(data, starts, sizes, rows[k])
        task.entry_address, task.entry_bytes = span_of(entries, entry_starts, entry_sizes, rows[k])
        task.top, task.left, task.height, task.width = regions[k, 0], regions[k, 1], height, width
        task.out_at, task.note_at, task.room = out_bytes, note_bytes, max(task.room, 0)
        # A picture without points occupies one lane to its end. The longest go first, so that lanes finish together.
        task.rank = k if task.entry_bytes else -task.nbytes
        rasters[k, 1], rasters[k, 2], rasters[k, 3] = (width + 1) * channels, channels, 1
        out_bytes += max(height * rasters[k, 1], 0) + 3 * RUN
        note_bytes += task.room
        longest = max(longest, task.nbytes)
        largest = max(largest, (height + _AROUND_REGION) * (width + _AROUND_REGION + MARGIN))
    return out_bytes, note_bytes, longest + OVERRUN_BYTES, 3 * largest + MARGIN + 2 * RUN
