"""Rice images as a subject of seek points. Importing this does not import numba."""

from collections.abc import Callable, Iterator

import numpy as np

from indexers.access.files import FileSet
from indexers.arena import Arena, Array, Bytes
from indexers.errors import DataError
from indexers.fits.rice import read_tiles
from indexers.seek.packs import MOST_PERCENT, room_for
from indexers.seek.subjects import Entries, Forecast, Subject

_SAVING = 0.5  # of the time that decoding takes, for a region an eighth as wide as its image
_SECONDS_A_BYTE = 2.5e-9
_STEP_PIXELS = 2**20


class RiceSubject(Subject):
    """An item is a file's image, and its entry is a record of one size for each tile.

    numbers: the files with Rice images. tilings, images: of all files.
    """

    name, noun = "Rice", "Rice image"

    def __init__(
        self,
        files: FileSet,
        numbers: Array,
        tilings: Array,
        images: Array,
        blame: Callable[[int, int, str], DataError],  # (file, tile, cause)
    ) -> None:
        self._files, self._numbers, self._tilings, self._images, self._blame = files, numbers, tilings, images, blame
        self._tile_counts = tilings["planes"] * images["height"]

    def items(self) -> tuple[Array, Array, Array]:
        return self._numbers, self._tilings["table_offset"][self._numbers], self._tilings["heap_nbytes"][self._numbers]

    def read(self, numbers: Array, heights: Array, tiles: Array) -> Entries | None:
        """The `seek_points` of a RicePixels whose regions lie in these files, and have these heights."""
        if self.directory is None:
            return None
        items, tops = self._numbers.searchsorted(numbers), tiles["top"] == 0
        sizes = self.directory.sizes[items] // self._tile_counts[numbers] // 8 * 8
        regions, rows = tiles["region"][tops], tiles["number"][tops]  # a run of records for each plane of a region
        # Not in the arena, all of which a GPU back end sends to its device.
        runs = self.directory.read(items[regions], Arena(), (rows * sizes[regions], (heights * sizes)[regions]))
        return Entries(runs.data, runs.starts, sizes * runs.sizes.any(), runs.tally)

    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        from indexers.fits.rice_points import walk

        entries = []
        for number in self._numbers[items].tolist():
            size = self._record_bytes(number)
            records = np.zeros((self._tile_counts[number], size), np.uint8)
            integers = np.empty(self._images["width"][number] if size else 0, np.int32)
            for data, regions, tiles in self._bands(number, arena) if size else ():
                walk(data, regions, tiles, integers, records[tiles["number"][0] :])
            entries.append(records.ravel())
        return entries

    def forecast(self, items: Array) -> Forecast:
        numbers = self._numbers[items]
        sizes, cut = self._tilings["heap_nbytes"][numbers], [self._record_bytes(number) > 0 for number in numbers]
        share = float(sizes @ cut / max(sizes.sum(), 1))
        return Forecast(share, share * MOST_PERCENT / 100, _SECONDS_A_BYTE, _SAVING, "narrow crops")

    def _record_bytes(self, number: int) -> int:
        """0 for an image whose tiles are not its rows, or too small for a point."""
        tiling, width = self._tilings[number], int(self._images["width"][number])
        if tiling[["tile_depth", "tile_height", "tile_width"]].item() != (1, 1, width):
            return 0
        room = room_for(int(tiling["heap_nbytes"])) // int(self._tile_counts[number])
        words = min(room // 8, -(-width // int(tiling["block"])))
        return 8 * words if words > 1 else 0

    def _bands(self, number: int, arena: Arena) -> Iterator[tuple[Bytes, Array, Array]]:
        """All of an image's tiles in order, a few at a time and each as a region."""
        height, width = self._images[["height", "width"]][number].item()
        count, step = int(self._tile_counts[number]), max(_STEP_PIXELS // width, 1)
        for first in range(0, count, step):
            planes, tops = np.divmod(np.arange(first, min(first + step, count)), height)
            regions = np.zeros((len(tops), 4), np.int64)
            regions[:, 0], regions[:, 2:] = tops, (1, width)
            numbers = np.full(len(tops), number)
            tilings, images = self._tilings.take(numbers), self._images.take(numbers)
            images["channels"] = 1
            arena.reset()
            yield read_tiles(
                self._files, numbers, tilings, images, planes, regions, arena, lambda _, *why: self._blame(number, *why)
            )[:3]
