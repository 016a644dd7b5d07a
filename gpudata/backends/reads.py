"""What to read for one or more passes over the same images: the union of the regions that start from each."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpudata.backends.program import chunks
from gpudata.datasets.columns import MixedPixels
from gpudata.datasets.sharing import LARGEST_SHARED, Stock, stock_of
from indexers.base.arena import Array
from indexers.contract import ADDRESS, COLUMN_STRIDE, ROW_STRIDE, Pixels

# Small regions that lie far apart are read one by one, if their union would take this many bytes more than twice them.
_MOST_WASTE = 2**18


class Reads:
    """The regions to read and decode, for columns of images that each want their own `regions`.

    Several columns must have one stock, that is, start from the same stored images. Each of those is then read once.

    pixels, regions: they have a row for each read.
    """

    def __init__(self, columns: Sequence[Pixels], regions: Sequence[Array]) -> None:
        self.pixels, self.regions, self._wanted = columns[0], regions[0], regions
        self._pixel_bytes = self.pixels.channels * self.pixels.dtype.itemsize
        self._serving: list[Array] = []  # for each column, the read that serves each row. Empty if nothing is shared
        if stocks := [found for found in map(stock_of, columns) if found]:
            self._unite(stocks[0][0], np.concatenate([rows for _, rows in stocks]), np.concatenate(regions))

    def chunks(self, threads: int) -> list[slice]:
        """Slices of the reads, for threads to share."""
        nbytes = sum(int(regions[:, 2] @ regions[:, 3]) for regions in self._wanted) * self._pixel_bytes
        if (depths := self.pixels.depths) is None or not self.pixels.reads_volumes_whole:
            return chunks(len(self.regions), nbytes, threads, self.pixels.rows_together)
        firsts = [0, *depths.cumsum().tolist()]
        return [slice(firsts[some.start], firsts[some.stop]) for some in chunks(len(depths), nbytes, threads)]

    def dealt(self, rasters: Array, reads: Array) -> Iterator[tuple[int, Array, Array]]:
        """Deal out the rasters of some reads: for each column that they serve, its number, rasters and rows."""
        if not self._serving:
            yield 0, rasters, reads
            return
        places = np.full(len(self.regions), -1)
        places[reads] = np.arange(len(reads))
        for number, (serving, wanted) in enumerate(zip(self._serving, self._wanted, strict=True)):
            if (rows := np.flatnonzero(places[serving] >= 0)).size:
                own, (down, across) = rasters[places[serving[rows]]], (wanted[rows] - self.regions[serving[rows]]).T[:2]
                elements = down * own[:, ROW_STRIDE] + across * own[:, COLUMN_STRIDE]
                own[:, ADDRESS] += elements * self.pixels.dtype.itemsize
                yield number, own, rows

    def _unite(self, stock: Stock, rows: Array, regions: Array) -> None:
        sources, serving = np.unique(rows, return_inverse=True)
        unions = _unions(regions, serving)
        waste = unions[:, 2] * unions[:, 3] - 2 * np.bincount(serving, regions[:, 2] * regions[:, 3])
        apart = waste * self._pixel_bytes > (LARGEST_SHARED if stock.are_pictures else _MOST_WASTE)
        if apart.any():
            keys = serving * len(rows) + apart[serving] * np.arange(len(rows))
            _, firsts, serving = np.unique(keys, return_index=True, return_inverse=True)
            sources, unions = rows[firsts], _unions(regions, serving)
        is_whole = np.array_equal(sources, np.arange(len(stock.pixels.sizes)))
        self.pixels, self.regions = stock.pixels if is_whole else MixedPixels([stock.pixels], sources), unions
        self._serving = np.split(serving, np.cumsum([len(wanted) for wanted in self._wanted])[:-1])


def _unions(regions: Array, groups: Array) -> Array:
    """The region around those of each group. Groups are numbered from 0, without gaps."""
    order = groups.argsort()
    corners, sizes, firsts = regions[order, :2], regions[order, 2:], np.flatnonzero(np.diff(groups[order], prepend=-1))
    starts, ends = np.minimum.reduceat(corners, firsts), np.maximum.reduceat(corners + sizes, firsts)
    return np.hstack((starts, ends - starts))
