"""Images whose size is known and whose pixels are not touched yet: Pixels -> read -> Stored -> decode -> Views.

A region is a row of an int64 table: (top, left, height, width), inside its image and at least 1x1.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexers.arena import Arena, Array

# Columns of `Views.table`. The address is that of the region's first pixel; strides are in elements, above zero.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, CHANNEL_STRIDE = range(4)


@dataclass(frozen=True)
class Views:
    """Decoded regions in native byte order, aligned for their dtype: an int64 table (n, 4), and what it points into."""

    table: Array
    memory: object = None
    fallbacks: Mapping[str, int] = field(default_factory=dict)  # how many regions took each slower path


class Stored(ABC):
    """The bytes under some regions, as the files hold them. A device may take them as they are."""

    picks: Array  # which of the regions that `read` was given these are, as places in that list

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """How much was read to get them, not counting what `Table.read` had read already."""

    @abstractmethod
    def decode(self, arena: Arena) -> Views:
        """Decode on the CPU, once: it may work in place. The views last until either arena is reset."""


class Pixels(ABC):
    """A column of images with one dtype and channel count. Threads may read different rows at once."""

    dtype: np.dtype[Any]
    channels: int
    sizes: Array  # int64 (n, 2): height and width

    @abstractmethod
    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        """Fetch the bytes under `regions[k]` of image `rows[k]`: one Stored for each encoding among them."""

    def bands(self, row: int, step: int) -> Iterator[Views]:
        """One image from top to bottom, `step` rows at a time. A band lasts until the next is asked for.

        An encoding that can be decoded only from the top overrides this, so that it need not start again for each.
        """
        (height, width), arena = self.sizes[row].tolist(), Arena()
        for top in range(0, height, step):
            (stored,) = self.read(np.array([row]), np.array([[top, 0, min(step, height - top), width]]), arena)
            yield stored.decode(arena)
            arena.reset()

    def reduced(self, most: Array) -> tuple["Pixels", Array]:
        """The same images, each up to `most` times smaller if that is quicker to decode, and by what whole factors."""
        return self, np.ones(len(most), np.int64)

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        """A short cut for regions of one size: read and decode straight into `out`, and give the bytes read.

        `out` is C-contiguous, of this dtype, with a region for each place on its first axis and its axes in stored
        order. `flips` says for each whether to flip it along (y, x), and is for images stored a channel at a time.
        None means that there is no short cut.
        """
        return None
