"""Rice images as a subject of seek points. Importing this does not import numba."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.axes import places_within
from indexers.base.errors import DataError
from indexers.codecs.rice import read_tiles, scratch_for
from indexers.contract import FOUND_PER_MILLE, NOT_LOOKED_AT, Entries, Forecast, Learnt, Subject, room_for
from indexers.storage.files import FileSet

_BAND_BYTES = 2**18  # of data. The keys of learnt entries depend on it
_STEP_PIXELS = 2**20

# Learning a band costs more than the crop that meets it, and pays only after many more. So it is rationed.
_BANDS_AT_FIRST, _BANDS_A_MEETING = 256, 0.04

_SECONDS_A_BYTE = 0.9e-9
_NARROW_CROP = 3  # what a region an eighth as wide as its image costs with ideal points, in whole rows decoded
_WAY_TO_CROP = 0.44  # and what reaching it costs without any


class RiceSubject(Subject):
    """The Rice images of some files. An item is a file's image, and its entry has a record of one size for each tile.

    A crop reads only some rows, so loaders learn an entry for each band of rows, when a crop meets it.

    numbers: the files that have Rice images.
    tilings, images: the TILING and IMAGE records of all files.
    """

    name, noun, part_noun = "Rice", "Rice image", "band"
    files: FileSet

    def __init__(
        self,
        files: FileSet,
        numbers: Array,
        tilings: Array,
        images: Array,
        blame: Callable[[int, int, str], DataError],  # (file, tile, cause)
    ) -> None:
        self.files, self._numbers, self._tilings, self._images, self._blame = files, numbers, tilings, images, blame
        self._tile_counts = (tilings["planes"] * images["height"]).clip(1)
        is_flat = tilings["tile_depth"] * tilings["tile_height"] == 1
        self._has_rows = is_flat & (tilings["tile_width"] == images["width"])  # whether each tile is one row
        self._band_counts = -(-tilings["heap_nbytes"] // _BAND_BYTES).clip(-self._tile_counts, -1)
        self._band_tiles = -(-self._tile_counts // self._band_counts)
        self._band_counts = -(-self._tile_counts // self._band_tiles) * self._has_rows
        self._first_bands = self._band_counts.cumsum() - self._band_counts
        self._record_sizes: dict[int, Array] = {}
        self._ration: float = _BANDS_AT_FIRST

    def items(self) -> tuple[Array, Array, Array]:
        return self._numbers, self._tilings["table_offset"][self._numbers], self._tilings["heap_nbytes"][self._numbers]

    def parts(self, per_mille: int) -> tuple[Array, Array]:
        numbers, bands = _expanded(np.zeros_like(self._band_counts), self._band_counts)
        return numbers, (self._tilings["table_offset"][numbers] + bands << 20) + self._record_bytes(per_mille)[numbers]

    def read(self, numbers: Array, regions: Array, tiles: Array) -> Entries | None:
        """The `seek_points` of a RicePixels whose regions lie in these files."""
        found, learnt = self.directory, self.learnt
        if not (source := found or learnt):
            return None
        sizes = self._record_bytes(learnt.per_mille)[numbers] if learnt else np.zeros(len(numbers), np.int64)
        was_found = np.zeros(len(numbers), bool)
        if found:
            items = self._numbers.searchsorted(numbers)
            was_found = found.pack_numbers[items] != NOT_LOOKED_AT
            sizes = np.where(was_found, found.sizes[items] // self._tile_counts[numbers] // 8 * 8, sizes)

        # There is a run of records for each plane of a region.
        tops = np.flatnonzero(tiles["top"] == 0)
        owners, firsts = tiles["region"][tops], tiles["number"][tops]
        counts = regions[owners, 2]
        spans = counts * sizes[owners]
        # Not in the arena, all of which a GPU back end sends to its device. A record of zeros has no points.
        data, starts = np.zeros(spans.sum(), np.uint8), spans.cumsum() - spans
        if found:
            found.read_into(items[owners], firsts * sizes[owners], spans * was_found[owners], data, starts)
        if learnt and len(runs := np.flatnonzero(spans * ~was_found[owners])):
            lefts = regions[owners[runs], 1]
            self._read_learnt(learnt, numbers[owners[runs]], firsts[runs], counts[runs], lefts, data, starts[runs])
        return Entries(data, starts, sizes, source.tally) if found or data.any() else None

    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        sizes, entries = self._record_bytes(FOUND_PER_MILLE), []
        for number in self._numbers[items].tolist():
            tiles = np.arange(self._tile_counts[number] if sizes[number] else 0)
            entries.append(self._walk(np.full(len(tiles), number), tiles, sizes[number], arena))
        return entries

    def forecast(self, items: Array, learnt_per_mille: int) -> Forecast:
        numbers = self._numbers[items]
        heaps, words = self._tilings["heap_nbytes"][numbers], self._record_bytes(FOUND_PER_MILLE)[numbers] // 8
        if not (cut := int(heaps @ (words > 0))):
            return Forecast(0, 0, _SECONDS_A_BYTE, 0, "narrow crops")
        before = _NARROW_CROP + (8 / self._record_bytes(learnt_per_mille)[numbers].clip(8)).clip(max=_WAY_TO_CROP)
        after = _NARROW_CROP + (1 / words.clip(1)).clip(max=_WAY_TO_CROP)
        share, saving = cut / int(heaps.sum()), float(heaps @ (1 - after / before)) / cut
        return Forecast(share, share * FOUND_PER_MILLE / 1000, _SECONDS_A_BYTE, saving, "narrow crops")

    def _record_bytes(self, per_mille: int) -> Array:
        """The size of a tile's record, by file. It is 0 for an image whose tiles are not its rows, or are too small."""
        if per_mille not in self._record_sizes:
            entries = 1 if per_mille == FOUND_PER_MILLE else self._band_counts.clip(1)
            room = room_for(self._tilings["heap_nbytes"] // entries, per_mille) * entries // self._tile_counts
            words = np.minimum(room // 8, -(-self._images["width"] // self._tilings["block"].clip(1)))
            self._record_sizes[per_mille] = np.where(self._has_rows & (words > 1), 8 * words, 0)
        return self._record_sizes[per_mille]

    def _read_learnt(
        self, learnt: Learnt, numbers: Array, firsts: Array, counts: Array, lefts: Array, out: Bytes, starts: Array
    ) -> None:
        """Copy the records of some runs of tiles to `out`. A band is learnt first if a point would serve the crop."""
        steps = self._band_tiles[numbers]
        runs, bands = _expanded(firsts // steps, (firsts + counts - 1) // steps + 1 - firsts // steps)
        numbers, firsts, steps = numbers[runs], firsts[runs], steps[runs]
        parts, sizes = self._first_bands[numbers] + bands, self._record_bytes(learnt.per_mille)[numbers]
        if learnt.takes_notes and not self.files.remote:  # in a store, the further rows would cost requests
            self._ration = min(self._ration + _BANDS_A_MEETING * len(parts), _BANDS_AT_FIRST)
            wanted = learnt.lacks(parts) & (lefts[runs] * sizes >= 8 * self._images["width"][numbers])
            if self._ration >= 1 and len(chosen := np.flatnonzero(wanted)[: int(self._ration)]):
                self._ration -= len(chosen)
                for size in set(sizes[chosen].tolist()):
                    self._learn(learnt, np.unique(parts[chosen][sizes[chosen] == size]), size)
        lows, highs = np.maximum(firsts, bands * steps), np.minimum(firsts + counts[runs], (bands + 1) * steps)
        offsets, starts = (lows - bands * steps) * sizes, starts[runs] + (lows - firsts) * sizes
        learnt.read_into(parts, offsets, (highs - lows) * sizes, out, starts)

    def _learn(self, learnt: Learnt, parts: Array, size: int) -> None:
        numbers = self._first_bands.searchsorted(parts, "right") - 1
        firsts = (parts - self._first_bands[numbers]) * self._band_tiles[numbers]
        counts = np.minimum(self._band_tiles[numbers], self._tile_counts[numbers] - firsts)
        owners, tiles = _expanded(firsts, counts)
        records, sizes = np.empty(0, np.uint8), np.zeros_like(counts)
        with suppress(DataError):  # damage beside a crop is for the crop that meets it to report
            records, sizes = self._walk(numbers[owners], tiles, size, Arena()), counts * size
        learnt.keep(parts, records, sizes.cumsum() - sizes, sizes)

    def _walk(self, numbers: Array, tiles: Array, size: int, arena: Arena) -> Bytes:
        """The records of these tiles of these files, end to end."""
        from indexers.codecs.rice_kernels import walk

        records, widest = np.zeros((len(tiles), size), np.uint8), int(self._images["width"][numbers].max(initial=1))
        scratch, step = scratch_for(widest, Arena()), max(_STEP_PIXELS // widest, 1)
        for first in range(0, len(tiles), step):
            arena.reset()
            some = slice(first, first + step)
            walk(*self._read_rows(numbers[some], tiles[some], arena), *scratch, records[some])
        return records.ravel()

    def _read_rows(self, numbers: Array, tiles: Array, arena: Arena) -> tuple[Bytes, Array, Array]:
        """What `read_tiles` gives for whole rows. Those that follow each other in a plane make one region."""
        planes, rows = np.divmod(tiles, self._images["height"][numbers])
        firsts = np.flatnonzero((rows == 0) | (np.diff(numbers, prepend=-1) != 0) | (np.diff(tiles, prepend=-1) != 1))
        numbers, heights = numbers[firsts], np.diff(firsts, append=len(tiles))
        tilings, images = self._tilings.take(numbers), self._images.take(numbers)
        images["channels"] = 1
        regions = np.column_stack((rows[firsts], np.zeros_like(heights), heights, images["width"]))

        def blame(region: int, tile: int, cause: str) -> DataError:
            return self._blame(int(numbers[region]), tile, cause)

        return read_tiles(self.files, numbers, tilings, images, planes[firsts], regions, arena, blame)[:3]


def _expanded(firsts: Array, counts: Array) -> tuple[Array, Array]:
    """For each number in some ranges, the range that it is in, and the number itself."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, firsts[owners] + places_within(counts)
