"""Masks from polygons and run lengths, equal to pycocotools' pixel for pixel."""

from collections.abc import Sequence

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.jit import inline, routine
from indexers.codecs.raw import DecodedPixels
from indexers.contract import Pixels, Stored

_FINE = 5  # pycocotools walks along an edge in fifths of a pixel
_INSIDE, _CROSSED = 1, 2  # the bits of a pixel while a polygon is drawn


class OutlinePixels(Pixels):
    """The masks of one picture's objects, with a row for each. Only the regions that are read are drawn.

    objects: for each row, the number of its first part and of the one after its last.
    parts: the start, the end and the height of each part. One with a height is a span of `runs`. One with a height of 0
        is a polygon, and a span of `corners`, which has x and y in turn.
    unit: the x and y that `corners` gives the picture's far corner, or 0 if corners are in fifths of a pixel.
    """

    def __init__(
        self, objects: Array, parts: Array, corners: Array, runs: Array, size: Sequence[int], unit: float
    ) -> None:
        self._objects, self._parts, self._corners, self._runs, self._unit = objects, parts, corners, runs, unit
        self.dtype, self.channels, self.sizes = np.dtype(np.uint8), 1, np.full((len(objects), 2), size, np.int64)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        (height, width), areas = self.sizes[0].tolist(), regions[:, 2] * regions[:, 3]
        out, starts = arena.take(int(areas.sum())), areas.cumsum() - areas
        tables = self._objects[rows], np.ascontiguousarray(regions), starts
        _draw(*tables, self._parts, self._corners, self._runs, height, width, self._unit, out)
        spans = zip(starts.tolist(), regions[:, 2:].tolist(), strict=True)
        crops = [out[start : start + down * along].reshape(1, down, along) for start, (down, along) in spans]
        return [DecodedPixels(np.arange(len(rows)), crops, 0)]


@routine
def _draw(
    objects: Array,
    regions: Array,
    starts: Array,
    parts: Array,
    corners: Array,
    runs: Array,
    height: int,
    width: int,
    unit: float,
    out: Array,
) -> None:
    for k in range(len(objects)):
        plane = out[starts[k] : starts[k] + regions[k, 2] * regions[k, 3]]
        plane[:] = 0
        for part in range(objects[k, 0], objects[k, 1]):
            if parts[part, 2]:
                _draw_runs(runs[parts[part, 0] : parts[part, 1]], height, regions[k], plane)
            else:
                _draw_polygon(corners[parts[part, 0] : parts[part, 1]], height, width, unit, regions[k], plane)


@inline
def _draw_runs(runs: Array, height: int, region: Array, plane: Array) -> None:
    """Draw run lengths. Runs of 0 and of 1 take turns, and go down one column after another."""
    top, left, down, along = region[0], region[1], region[2], region[3]
    end = 0
    for number in range(len(runs)):
        start, end = end, end + runs[number]
        if number % 2:
            for x in range(max(start // height, left), min((end - 1) // height + 1, left + along)):
                for y in range(max(start - x * height, top), min(end - x * height, top + down)):
                    plane[(y - top) * along + x - left] = _INSIDE


@inline
def _fine(corner: int, length: int, unit: float) -> int:
    return int(_FINE * (corner / unit * length) + 0.5) if unit else corner


@inline
def _draw_polygon(corners: Array, height: int, width: int, unit: float, region: Array, plane: Array) -> None:
    """Mark where the edges cross the middle of each column, as `rleFrPoly` does, and fill between the marks."""
    top, left, down, along = region[0], region[1], region[2], region[3]
    first_row, last_row, first_column, last_column = down, 0, along, 0
    for at in range(0, len(corners), 2):
        to = (at + 2) % len(corners)
        x0, y0 = _fine(corners[at], width, unit), _fine(corners[at + 1], height, unit)
        x1, y1 = _fine(corners[to], width, unit), _fine(corners[to + 1], height, unit)
        steps, is_flat = max(abs(x1 - x0), abs(y1 - y0)), abs(x1 - x0) >= abs(y1 - y0)
        if (x0 > x1) if is_flat else (y0 > y1):
            x0, y0, x1, y1 = x1, y1, x0, y0
        slope = (y1 - y0 if is_flat else x1 - x0) / max(steps, 1)
        u, v = x0, y0
        for step in range(steps + 1):
            last_u, last_v = u, v
            u = x0 + step if is_flat else int(x0 + slope * step + 0.5)
            v = int(y0 + slope * step + 0.5) if is_flat else y0 + step
            x = min(u, last_u) // _FINE - left
            if u != last_u and min(u, last_u) % _FINE == _FINE // 2 and 0 <= x < along:
                y = min(max((min(v, last_v) + _FINE // 2) // _FINE - top, 0), down)
                first_row, last_row = min(first_row, y), max(last_row, y)
                first_column, last_column = min(first_column, x), max(last_column, x)
                if y < down:
                    plane[y * along + x] ^= _CROSSED
    for y in range(first_row, min(last_row + 1, down)):
        row = plane[y * along + first_column : y * along + last_column + 1]
        if y + 1 < down:
            below = plane[(y + 1) * along + first_column :]
            for x in range(len(row)):
                below[x] ^= row[x] & _CROSSED
        for x in range(len(row)):
            row[x] = (row[x] | row[x] >> 1) & _INSIDE
