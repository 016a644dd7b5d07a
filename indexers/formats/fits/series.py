"""One image of every FITS file: how its values convert, and how it is read if it is compressed."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.axes import places_in_box
from indexers.base.errors import DataError
from indexers.base.limits import PIXELS
from indexers.codecs.cards import COPY_AGAIN
from indexers.codecs.raw import DecodedPixels, places_in, read_plain_into
from indexers.codecs.records import FLIP_SIGN, KEEP, SCALE_FLOAT, SCALE_INTEGER, TILING
from indexers.codecs.rice import RicePixels, read_tiles
from indexers.contract import Catalog, Stored
from indexers.formats.arrays.series import ENTRY_WORDS, Form, Series
from indexers.formats.catalogs import groups, unsound_index, words_at
from indexers.formats.fits.hdus import RENEW_DATASUM, datasum_fault
from indexers.formats.fits.seeking import RiceSubject
from indexers.formats.fits.tiles import TileReader, paste
from indexers.formats.fits.tiling import DETAILS
from indexers.storage.files import File

TRUST_VARIABLE = "GPUDATA_IGNORE_DATASUM"

_DETAIL_WORDS = DETAILS.itemsize // 8


class FitsSeries(Series):
    """The same image of every file. Rice images are decoded in batches, and other compressed ones a tile at a time."""

    channels_first = True

    def __init__(self, catalog: Catalog, forms: Sequence[Form | None], rows: bool) -> None:
        super().__init__(catalog, forms, rows)
        self.checks_whole_reads &= os.environ.get(TRUST_VARIABLE, "0") in ("", "0")
        count = len(self.files) if (self.present & ~self.plain).any() else 0
        self._details, self._tilings = np.zeros(count, DETAILS), np.zeros(count, TILING)
        self._tile_shapes = np.ones((count, self.lengths.shape[1] + 1), np.int64)
        self._batched = np.zeros(count, bool)  # whether RicePixels can describe the image
        for form_id, numbers in groups(self.form_ids):
            if (form := forms[form_id]) and form["encoding"]:
                self._take_tiling(catalog, form, numbers)

    def _take_tiling(self, catalog: Catalog, form: Form, numbers: Array) -> None:
        """Note how the images of some files of one form are tiled, and whether they can be decoded in batches."""
        ndim, tiling = form["ndim"], form["tiling"]
        words = words_at(catalog, numbers, form["at"] + ENTRY_WORDS, 2 * ndim + _DETAIL_WORDS)
        shapes, details, tiles = words[:, :ndim], words[:, ndim:-ndim].copy().view(DETAILS)[:, 0], words[:, -ndim:]
        table_nbytes = np.ceil(shapes / tiles.clip(1)).prod(1) * tiling["row_nbytes"]
        if (tiles < 1).any() or (tiles > shapes).any() or (table_nbytes > self.entries["nbytes"][numbers]).any():
            raise unsound_index(catalog, numbers[0])
        largest = shapes.prod(1, np.float64).argmax()  # the limit may have been higher when the index was made
        PIXELS.check(math.prod(shapes[largest].tolist()), path=self.files.paths[numbers[largest]], place=form["place"])
        self._details[numbers], self._tile_shapes[numbers, :ndim] = details, tiles

        columns = tiling["columns"]
        usual = {"COMPRESSED_DATA": "B", "ZSCALE": "D", "ZZERO": "D", "ZBLANK": "J" if tiling["quantisation"] else ""}
        odd = any(name in columns and columns[name][2] not in codes for name, codes in usual.items())
        if form["encoding"] != "RICE_1" or "COMPRESSED_DATA" not in columns or odd or ndim - self.rows < 2:
            return
        # The leading axes count as one, if that leaves each tile a run of planes.
        shapes, tiles = (np.pad(a, ((0, 0), (1, 0)), constant_values=1) for a in (shapes, tiles))
        runs = (tiles[:, :-3] == 1).all(1) & ((shapes[:, -3] % tiles[:, -3] == 0) | (shapes[:, :-3] == 1).all(1))
        self._batched[numbers] = runs

        records, entries = np.zeros(len(numbers), TILING), self.entries[numbers]
        records["table_offset"], records["planes"] = entries["offset"], shapes[:, :-2].prod(1)
        records["heap_offset"] = entries["offset"] + details["heap_start"]
        records["heap_nbytes"] = entries["nbytes"] - details["heap_start"]
        records["tile_depth"], records["tile_height"], records["tile_width"] = tiles[:, -3:].T
        for name in ("row_nbytes", "bytepix", "block", "quantisation"):
            records[name] = tiling[name]
        for name in ("null", "seed", "scale", "zero"):
            records[name] = details[name]
        for name, column in (("data", "COMPRESSED_DATA"), ("scale", "ZSCALE"), ("zero", "ZZERO"), ("null", "ZBLANK")):
            records[f"{name}_column"] = columns.get(column, [-1])[0]
        records["wide_pointers"] = columns["COMPRESSED_DATA"][1] == "Q"
        self._tilings[numbers] = records

    @functools.cached_property
    def seeking(self) -> RiceSubject | None:
        if not len(numbers := np.flatnonzero(self._batched)):
            return None
        return RiceSubject(self.files, numbers, self._tilings, self.images(True).records, self._whole_tile_error)

    @functools.cached_property
    def _conversions(self) -> list[int]:
        """Each form's conversion. If some images of an integer type are scaled or have BLANK, all give floats."""
        stored = [dtype.newbyteorder("=") for dtype in self.stored_dtypes]
        scalings = [form["scaling"] if form else "none" for form in self.forms]
        in_use = np.flatnonzero(np.bincount(self.form_ids)).tolist()
        as_floats = {stored[at] for at in in_use if scalings[at] == "linear" and stored[at].itemsize < 8}
        conversions = []
        for dtype, scaling in zip(stored, scalings, strict=True):
            if dtype.kind == "f":
                conversions.append(KEEP if scaling == "none" else SCALE_FLOAT)
            elif scaling == "linear" or dtype in as_floats:
                conversions.append(SCALE_INTEGER)
            else:
                conversions.append(KEEP if scaling == "none" else FLIP_SIGN)
        return conversions

    @functools.cached_property
    def dtypes(self) -> list[np.dtype[Any]]:
        codes = []
        for stored, conversion in zip(self.stored_dtypes, self._conversions, strict=True):
            if conversion == SCALE_INTEGER:
                codes.append("f4" if stored.itemsize <= 2 else "f8")
            else:
                kind = {"u": "i", "i": "u"}[stored.kind] if conversion == FLIP_SIGN else stored.kind
                codes.append(f"{kind}{stored.itemsize}")
        return [np.dtype(code) for code in codes]

    @functools.cached_property
    def loads_as_stored(self) -> Array:
        return np.asarray(self.plain & (self.per_file(self._conversions) == KEEP))

    def describe_images(self, channels_first: bool) -> Array:
        images = super().describe_images(channels_first)
        images["conversion"] = self.per_file(self._conversions)
        images["has_blank"] = self.per_file([bool(form and form["has_blank"]) for form in self.forms])
        images["blank"], images["scale"] = self.entries["blank"], self.entries["scale"]
        images["zero"] = np.where(self.entries["zero"] == 0, -0.0, self.entries["zero"])  # adding -0.0 changes nothing
        return images

    def fetch(self, number: int, slot: int) -> tuple[Array, int]:
        images = self.images(True).records[number : number + 1].copy()
        height, width, channels = (int(images[name][0]) for name in ("height", "width", "channels"))
        region = np.array([[0, 0, height, width]])
        if self.plain[number]:
            images["offset"] = self.offsets(number, slot)
            out = np.empty((1, channels, height, width), self.dtypes[self.form_ids[number]])
            nbytes = read_plain_into(self.files, np.array([number]), images, region, out, Arena())
        else:
            out, nbytes = self._decode_on_host(number, slot, region[0])
        return out.reshape(self.shape(number)), nbytes

    def box(self, number: int, slot: int, key: tuple[slice, ...]) -> tuple[Array, int]:
        if self.plain[number]:
            return super().box(number, slot, key)
        shape = [part.stop - part.start for part in key]
        if not self._batched[number]:
            key = (slice(slot, slot + 1), *key) if self.rows else key
            with self.files.open(number) as file:
                reader = self._reader(file, number, slot)
                values = reader.box([part.start for part in key], [part.stop for part in key])
            return self._convert(values, number).reshape(shape), reader.nbytes
        leading = self.shape(number)[:-2]
        planes = places_in_box(leading, key[:-2]).reshape(-1, shape[-3])
        firsts, numbers = slot * math.prod(leading) + planes[:, 0], np.full(len(planes), number)
        regions = np.tile([key[-2].start, key[-1].start, *shape[-2:]], (len(planes), 1))
        slots, out, arena = np.full(len(planes), slot), np.empty((len(planes), *shape[-3:]), self.dtype), Arena()
        rice = self._read_rice(numbers, slots, regions, np.arange(len(planes)), self.dtype, arena, (firsts, shape[-3]))
        rice.decode_into(*places_in(out, regions, shape[-3]), arena)
        return out.reshape(shape), rice.nbytes + self._fill_fallbacks(rice, numbers, slots, out)

    def decodes_planes(self, numbers: Array) -> bool:
        if self.plain[numbers].any():
            return False
        return bool((self._batched[numbers] & (self._tilings["tile_depth"][numbers] == 1)).all())

    def read_planes(self, numbers: Array, slots: Array, planes: Array, regions: Array, arena: Arena) -> Stored:
        firsts = slots * self.images(True).records["channels"][numbers] + planes
        rice = self._read_rice(numbers, slots, regions, np.arange(len(numbers)), self.dtype, arena, (firsts, 1))
        return self._whole(rice, numbers, slots)

    def read_encoded(
        self, numbers: Array, slots: Array, regions: Array, picks: Array, channels_first: bool, arena: Arena
    ) -> list[Stored]:
        if not channels_first and (self.ndims[numbers] > 2).any():
            return super().read_encoded(numbers, slots, regions, picks, channels_first, arena)
        batched, stored = self._batched[numbers], list[Stored]()
        if np.count_nonzero(batched):
            numbers_here, slots_here = numbers[batched], slots[batched]
            rice = self._read_rice(numbers_here, slots_here, regions[batched], picks[batched], self.dtype, arena)
            stored.append(self._whole(rice, numbers_here, slots_here))
        if len(others := np.flatnonzero(~batched)):
            decoded = self.files.map(lambda k: self._decode_on_host(numbers[k], slots[k], regions[k]), others.tolist())
            crops, counts = zip(*decoded, strict=True)
            stored.append(DecodedPixels(picks[others], list(crops), sum(counts)))
        return stored

    def decode_into(self, numbers: Array, slots: Array, regions: Array, out: Array, arena: Arena) -> int | None:
        if not self._batched[numbers].all():
            return None
        rice = self._read_rice(numbers, slots, regions, np.arange(len(numbers)), out.dtype, arena)
        channels = int(rice.regions["channels"][0])
        rice.decode_into(*places_in(out, regions, channels), arena)
        return rice.nbytes + self._fill_fallbacks(rice, numbers, slots, out.reshape(-1, channels, *regions[0, 2:]))

    def _read_rice(
        self,
        numbers: Array,
        slots: Array,
        regions: Array,
        picks: Array,
        dtype: np.dtype[Any],
        arena: Arena,
        runs: tuple[Array, int] | None = None,
    ) -> RicePixels:
        """The tiles under regions of whole samples, or of `runs` of planes: the first of each, and their length."""

        def blame(region: int, tile: int, cause: str) -> DataError:
            return self._tile_error(numbers[region], slots[region], tile, cause)

        tilings, images = self._tilings.take(numbers), self.images(True).records.take(numbers)
        planes, images["channels"] = runs or (slots * images["channels"], images["channels"])
        data, table, tiles, nbytes = read_tiles(self.files, numbers, tilings, images, planes, regions, arena, blame)
        points = self.seeking.read(numbers, regions, tiles) if self.seeking else None
        return RicePixels(picks, data, table, tiles, dtype, nbytes + (len(points.data) if points else 0), blame, points)

    def _whole(self, rice: RicePixels, numbers: Array, slots: Array) -> Stored:
        """The Rice tiles as they are, unless some are empty because their pixels are stored another way."""
        has_others = np.count_nonzero(rice.tiles["start"] == rice.tiles["end"])
        return self._decode_with_fallbacks(rice, numbers, slots) if has_others else rice

    def _decode_with_fallbacks(self, rice: RicePixels, numbers: Array, slots: Array) -> DecodedPixels:
        """The regions decoded on the CPU, with the tiles that are stored in another way than Rice."""
        shapes = rice.regions[["channels", "height", "width"]].tolist()
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        out = np.empty(ends[-1], rice.dtype)
        rice.decode_into(out.view(np.uint8), np.append(0, ends[:-1]) * out.itemsize, Arena())
        crops = [part.reshape(shape) for part, shape in zip(np.split(out, ends[:-1]), shapes, strict=True)]
        return DecodedPixels(rice.picks, crops, rice.nbytes + self._fill_fallbacks(rice, numbers, slots, crops))

    def _fill_fallbacks(self, rice: RicePixels, numbers: Array, slots: Array, crops: Any) -> int:
        """Decode the tiles that are stored some other way, and give the bytes read."""
        nbytes, empty = 0, rice.tiles[rice.tiles["start"] == rice.tiles["end"]]
        for k, places in groups(empty["region"]) if len(empty) else ():
            with self.files.open(numbers[k]) as file:
                reader = self._reader(file, numbers[k], slots[k])
                for tile in empty[places]:
                    values = reader.tile(int(tile["number"]), list(tile[["depth", "height", "width"]].item()))
                    paste(self._convert(values, numbers[k]), list(tile[["channel", "top", "left"]].item()), crops[k])
            nbytes += reader.nbytes
        return nbytes

    def _decode_on_host(self, number: int, slot: int, region: Array) -> tuple[Array, int]:
        """A region of a compressed image, as (channels, height, width)."""
        if self._batched[number]:
            numbers, slots, dtype = np.array([number]), np.array([slot]), self.dtypes[self.form_ids[number]]
            rice = self._read_rice(numbers, slots, region[None], np.zeros(1, np.int64), dtype, Arena())
            decoded = self._decode_with_fallbacks(rice, numbers, slots)
            return decoded.crops[0], decoded.nbytes
        top, left, height, width = region.tolist()
        with self.files.open(number) as file:
            reader = self._reader(file, number, slot)
            low, high = [0] * len(reader.shape), list(reader.shape)
            if self.ndims[number] >= 2:
                low[-2:], high[-2:] = (top, left), (top + height, left + width)
                if min(top, left, height - 1, width - 1) < 0 or (np.array(high) > reader.shape).any():
                    raise ValueError("a region is empty or outside its image")
            if self.rows:
                low[0], high[0] = int(slot), int(slot) + 1
            values = reader.box(low, high)
        return self._convert(values, number).reshape(-1, height, width), reader.nbytes

    def _reader(self, file: File, number: int, slot: int) -> TileReader:
        shape = [int(self.counts[number]), *self.shape(number)] if self.rows else list(self.shape(number))
        tile_shape = self._tile_shapes[number, : len(shape)].tolist()
        blame = functools.partial(self._tile_error, number, slot)
        form, entry = self.form(number), self.entries[number]
        return TileReader(file, form, entry, self._details[number], shape, tile_shape, blame)

    def _convert(self, values: Array, number: int) -> Array:
        """Stored values with BSCALE, BZERO and BLANK applied."""
        from indexers.codecs.raw_kernels import convert

        image = self.images(True).records[number]
        if image["conversion"] == KEEP:
            return values
        out = np.empty(values.shape, self.dtypes[self.form_ids[number]])
        convert(values.reshape(-1).view(np.uint8), 0, out.reshape(-1).view(np.uint8), 0, values.size, image, False)
        return out

    def _tile_error(self, number: int, slot: int | None, tile: int, cause: str) -> DataError:
        return self.error(number, slot, cause, COPY_AGAIN, f"tile {tile}")

    def _whole_tile_error(self, number: int, tile: int, cause: str) -> DataError:
        return self._tile_error(number, None, tile, cause)

    def check_sum(self, number: int) -> None:
        entry = self.entries[number]
        with self.files.open(number) as file:
            fault = datasum_fault(file, int(entry["offset"]), int(entry["nbytes"]), int(entry["checksum"]))
        if fault:
            advice = f"{RENEW_DATASUM}, or set {TRUST_VARIABLE}=1 to train on it as it is."
            raise self.error(number, None, f"the image is damaged: {fault}", advice)
