"""Where masks are not zero, which a loader finds once and keeps."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gpudata.datasets.columns import Counted, decoded_rows, depths_of
from indexers.base.arena import Arena, Array
from indexers.contract import Pixels

_MOST_KEPT_BYTES = 2**29
_EMPTY = np.uint8(0)  # a place before and after each plane, so that every run has two edges
_BYTES_BESIDE_EDGES = 400  # the Python objects of one entry


@dataclass(frozen=True)
class Foreground:
    """The places of a mask where any channel or frame has neither zero nor NaN. A place is (z, y, x).

    edges: where each run of them starts and stops, counting the mask's places in C order.
    """

    shape: tuple[int, int, int]
    edges: Array

    @classmethod
    def of(cls, pixels: Pixels, volumes: range, counted: Counted) -> "Foreground":
        """The foreground of one sample, whose frames are these volumes or flat images of a column."""
        depths, arena = depths_of(pixels), Arena()
        firsts, depth = (depths.cumsum() - depths)[volumes], int(depths[volumes[0]])
        height, width = pixels.sizes[firsts[0]].tolist()
        bits = np.zeros((depth, (height * width + 7) // 8), np.uint8)
        for first in firsts.tolist():
            for z, values in decoded_rows(pixels, np.arange(first, first + depth), arena, counted):
                for channel in np.moveaxis(values, -1, 0):
                    bits[z] |= np.packbits(channel != 0 if channel.dtype.kind in "biu" else np.abs(channel) > 0)
        by_plane = [
            np.flatnonzero(np.diff(np.unpackbits(plane, count=height * width), prepend=_EMPTY, append=_EMPTY) != 0)
            + z * height * width
            for z, plane in enumerate(bits)
        ]
        edges = np.concatenate(by_plane).astype(np.min_scalar_type(depth * height * width))
        return cls((depth, height, width), edges)

    def __bool__(self) -> bool:
        return bool(len(self.edges))

    def places(self, uniform: Array) -> Array:
        """One of its places for each random number, each as likely as any other."""
        stops = self.edges[1::2].astype(np.int64)
        totals = (stops - self.edges[::2].astype(np.int64)).cumsum()
        ranks = (uniform * totals[-1]).astype(np.int64)
        runs = totals.searchsorted(ranks, "right")
        return np.column_stack(np.unravel_index(stops[runs] - (totals[runs] - ranks), self.shape))

    def holds(self, places: Array) -> Array:
        """Whether each of some places is in the foreground."""
        numbers = np.ravel_multi_index(tuple(places.T), self.shape, mode="clip").astype(self.edges.dtype)
        inside: Array = self.edges.searchsorted(numbers, "right") % 2 == 1
        return inside


class Foregrounds:
    """A bounded store of foregrounds, by any key. Once it is full, further ones are not kept."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Foreground] = {}
        self._room, self._lock = _MOST_KEPT_BYTES, threading.Lock()

    def get(self, key: Hashable) -> Foreground | None:
        return self._kept.get(key)

    def keep(self, key: Hashable, foreground: Foreground) -> None:
        nbytes = foreground.edges.nbytes + _BYTES_BESIDE_EDGES
        with self._lock:
            if key not in self._kept and nbytes <= self._room:
                self._kept[key], self._room = foreground, self._room - nbytes
