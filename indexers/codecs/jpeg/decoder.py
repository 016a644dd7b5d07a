"""Regions of many JPEGs in one call, which does not hold the GIL."""

import threading
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from indexers.base.arena import Arena, Array, Bytes, address_of, aligned_bytes
from indexers.base.background import Compilation
from indexers.codecs.jpeg.colour import MARGIN, RUN
from indexers.codecs.jpeg.entropy import LANES, OVERRUN_BYTES, STATE, prepare
from indexers.codecs.jpeg.lanes import LANE, PICTURE, TASK, decode_tasks

_AROUND_REGION = 32  # pixels that whole MCUs add to a region along one axis, at most
_MOST_KEPT_BYTES = 2**26  # of scratch memory, by a thread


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
    """Each array has a row for each region.

    views: a table for `Views`, with an address of 0 where the picture is unusual or unsound, and left to others.
    used_entry: whether decoding started from the picture's seek points.
    was_tried: False if all were left because the decoder is being compiled.
    """

    views: Array
    used_entry: Array
    notes: Notes
    was_tried: bool
    _sizes: Array
    _memory: Bytes

    def pixels(self, k: int) -> Array:
        """A region that was decoded, as an array of shape (height, width, channels)."""
        address, *strides = self.views[k].tolist()
        shape = (*self._sizes[k].tolist(), strides[1])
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
    tasks = np.zeros(len(rows), TASK)
    tasks["address"], tasks["nbytes"] = _spans(pictures, rows)
    if entries is not None:
        tasks["entry_address"], tasks["entry_bytes"] = _spans(entries, rows)
    tasks["top"], tasks["left"], tasks["height"], tasks["width"] = _, _, heights, widths = regions.T
    tasks["factor"], tasks["room"], tasks["pixels_at"] = factors, rooms, -1

    note_ends = tasks["room"].cumsum()
    notes, note_starts = np.empty(int(tasks["room"].sum()), np.uint8), note_ends - tasks["room"]
    tasks["note_address"] = address_of(notes) + note_starts
    row_strides = (widths + 1) * channels
    out_bytes = heights * row_strides + 3 * RUN
    out_ends = out_bytes.cumsum()
    out, tasks["out_at"] = arena.take(int(out_bytes.sum())), out_ends - out_bytes

    stream_bytes = int(tasks["nbytes"].max(initial=0)) + OVERRUN_BYTES
    plane_bytes = (
        3 * int(((heights + _AROUND_REGION) * (widths + (_AROUND_REGION + MARGIN))).max(initial=0)) + MARGIN + 2 * RUN
    )
    scratch = _scratch.take(LANES * stream_bytes + min(len(rows), LANES) * plane_bytes)
    streams, planes = scratch[: LANES * stream_bytes], scratch[LANES * stream_bytes :]

    # A picture without points occupies one lane to its end. The longest go first, so that the lanes finish together.
    order = np.where(tasks["entry_bytes"], 0, -tasks["nbytes"]).argsort(kind="stable")
    own = _scratch.state, _scratch.lanes, _scratch.pictures
    if was_tried := wait or not _compilation.is_under_way():
        decode_tasks(*own, tasks, order, channels, streams, stream_bytes, planes, plane_bytes, out)

    views = np.ones((len(rows), 4), np.int64)
    views[:, 0] = np.where(tasks["pixels_at"] < 0, 0, address_of(out) + tasks["pixels_at"])
    views[:, 1], views[:, 2] = row_strides, channels
    noted = Notes(notes, note_starts, tasks["noted_bytes"])
    return Decoded(views, tasks["used_entry"], noted, was_tried, regions[:, 2:], out)


def find_points(pictures: Strings, rows: Array, rooms: Array) -> Notes:
    """An entry for each of these pictures that is sound to its end, of at most `rooms[k]` bytes."""
    return decode(pictures, rows, np.zeros((len(rows), 4), np.int64), Arena(), rooms=rooms, wait=True).notes


def compile_now() -> None:
    nothing = np.zeros(0, np.int64)
    find_points(Notes(np.zeros(0, np.uint8), nothing, nothing), nothing, nothing)


def least_room(height: int) -> int:
    """Enough room for an entry of any picture of this height."""
    return 24 + 8 * -(-height // 8)


def _spans(strings: Strings, rows: Array) -> tuple[Array, Array]:
    """Addresses and sizes. A string that does not lie in the data is empty."""
    starts, sizes = strings.starts[rows], strings.sizes[rows]
    inside = ((starts | sizes) >= 0) & (sizes <= len(strings.data) - starts)
    return address_of(strings.data) + starts, sizes * inside
