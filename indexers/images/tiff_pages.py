"""The stored values of one page of a TIFF. Only the strips or tiles under a region are read and decoded."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from indexers import limits
from indexers.arena import Array, Bytes
from indexers.images.errors import CONVERT, BadPicture, check_limit
from indexers.images.inflating import Inflater
from indexers.images.readers import PictureFile, Ranges, Region, no_ranges
from indexers.images.samples import copy_pixels
from indexers.images.tiff_codecs import DEFLATES, RAW, Codec, PackedRows, codec_of

# The tags that say what the pixels are. tifffile passes over one that it cannot read, and takes its default.
_VITAL_TAGS = frozenset({256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 317, 320, 338, 339, 347})
_VITAL_TAGS |= {322, 323, 324, 325}
_STRIP_SIZES, _NO_DATA = 279, 42113
_TALL_BYTES = 2**24  # a deflated strip of more is inflated a piece at a time
_WORTH_SKIPPING = 2**12  # bytes between the wanted parts of two plain rows
_INPUT_BYTES = 2**16  # zlib copies what it has not used yet, after each row


class Page:
    """Segments in a grid for each plane. A page has one plane with all samples, or a plane for each."""

    def __init__(self, file: PictureFile, page: Any, codec: Codec) -> None:
        self.height, self.width, self.samples = page.imagelength, page.imagewidth, page.samplesperpixel
        self.dtype, self.block_rows, self._file, self._codec = codec.dtype, codec.rows, file, codec
        self._is_tiled = page.is_tiled
        grid = (self.samples // codec.samples, -(-self.height // codec.rows), -(-self.width // codec.width))
        count = math.prod(grid)
        if (listed := min(len(page.dataoffsets), len(page.databytecounts))) < count:
            raise BadPicture(f"the TIFF is damaged: it lists {listed:,} of its {count:,} strips or tiles")
        self._offsets = np.array(page.dataoffsets[:count], np.int64).reshape(grid)
        self._sizes = np.array(page.databytecounts[:count], np.int64).reshape(grid)
        self._fill = page.nodata
        if codec.compression == RAW:
            self._settle_plain_sizes(is_stated=page.is_tiled or _STRIP_SIZES in page.tags)
        self._check_extents(may_be_sparse=page.is_geotiff or _NO_DATA in page.tags)

    def ranges(self, region: Region) -> Ranges:
        down, across = self._under(region)
        return self._offsets[:, down, across].ravel(), self._sizes[:, down, across].ravel()

    def decode(self, region: Region, data: Bytes) -> Array:
        """(height, width, samples), from the bytes of `ranges`."""
        (top, left, height, width), codec, (down, across) = region, self._codec, self._under(region)
        planes = np.empty((len(self._sizes), height, width, codec.samples), self.dtype)
        sizes = self._sizes[:, down, across]
        if not sizes.all():
            planes.fill(self._fill)
        ends, columns = sizes.cumsum().reshape(sizes.shape), min(codec.width, left + width - across.start * codec.width)
        for plane, out in enumerate(planes):
            ys, xs = sizes[plane].nonzero()
            if not len(ys):
                continue
            spans = zip(ends[plane, ys, xs].tolist(), sizes[plane, ys, xs].tolist(), strict=True)
            ys, xs = ys + down.start, xs + across.start
            numbers = np.ravel_multi_index((plane, ys, xs), self._sizes.shape).tolist()
            rows = int(self._rows_in(ys).sum())
            values = codec.decode([data[end - size : end] for end, size in spans], numbers, rows, columns)
            corners = zip((ys * codec.rows - top).tolist(), (xs * codec.width - left).tolist(), strict=True)
            for place, (y, x) in enumerate(corners):
                part = values[place * codec.rows : (place + 1) * codec.rows][
                    max(-y, 0) : height - y, max(-x, 0) : width - x
                ]
                copy_pixels(part, out[max(y, 0) : y + codec.rows, max(x, 0) : x + codec.width])
        return _samples_last(planes)

    def blocks(self, rows: int) -> Iterator[Array]:
        """The whole page from top to bottom. `rows` is a multiple of `block_rows`."""
        for top in range(0, self.height, rows):
            region = (top, 0, min(rows, self.height - top), self.width)
            yield self.decode(region, self._file.gather(self.ranges(region)))

    def _under(self, region: Region) -> tuple[slice, slice]:
        (top, left, height, width), rows, columns = region, self._codec.rows, self._codec.width
        return slice(top // rows, -(-(top + height) // rows)), slice(left // columns, -(-(left + width) // columns))

    def _rows_in(self, ys: Array) -> Array:
        """Of the segments at these places down the grid. Tiles are padded, and the last strip is not."""
        rows = self._codec.rows
        return np.full_like(ys, rows) if self._is_tiled else np.minimum(rows, self.height - ys * rows)

    def _settle_plain_sizes(self, is_stated: bool) -> None:
        """Some writers give uncompressed segments too large a size, or none."""
        needed = self._rows_in(np.arange(self._sizes.shape[1]))[:, np.newaxis] * self._codec.row_bytes
        if is_stated and ((self._sizes > 0) & (self._sizes < needed)).any():
            raise BadPicture("the TIFF is damaged: its pixels end before its last row")
        self._sizes = np.where(self._offsets > 0, needed, 0)

    def _check_extents(self, may_be_sparse: bool) -> None:
        """GDAL leaves out segments that hold no data. In any other file, they were never written."""
        self._sizes[self._offsets == 0] = 0
        if not may_be_sparse and not self._sizes.all():
            missing = np.count_nonzero(self._sizes == 0)
            raise BadPicture(f"the TIFF is damaged: {missing:,} of its strips or tiles were never written")
        if min(self._offsets.min(), self._sizes.min()) < 0 or (self._sizes > self._file.size - self._offsets).any():
            raise BadPicture(f"the TIFF is truncated: it ends early, after {self._file.size:,} bytes")


class _PlainStrips(Page):
    """Each row is read where it lies, and of a wide one only the part under the region."""

    _codec: PackedRows

    def __init__(self, file: PictureFile, page: Any, codec: PackedRows) -> None:
        super().__init__(file, page, codec)
        self.block_rows = 1

    def ranges(self, region: Region) -> Ranges:
        (top, _, height, _), codec = region, self._codec
        first, count = self._columns(region)
        pixel_bits = codec.samples * codec.bits
        strips, rows = np.divmod(np.arange(top, top + height), codec.rows)
        offsets = self._offsets[:, strips, 0] + rows * codec.row_bytes + first * pixel_bits // 8
        return offsets.ravel(), np.full(offsets.size, -(-count * pixel_bits // 8))

    def decode(self, region: Region, data: Bytes) -> Array:
        (_, left, height, width), codec = region, self._codec
        first, _ = self._columns(region)
        rows = codec.in_order(data).reshape(len(self._sizes) * height, -1)
        values = codec.values(rows, left + width - first)[:, left - first :]
        return _samples_last(values.reshape(-1, height, width, codec.samples))

    def _columns(self, region: Region) -> tuple[int, int]:
        """The first that is read, which starts a byte, and their count."""
        _, left, _, width = region
        if (self.width - width) * self._codec.samples * self._codec.bits // 8 < _WORTH_SKIPPING:
            return 0, self.width
        return left - left % 8, width + left % 8


class _TallStrips(Page):
    """Deflated strips that are too large to hold. One under a region is inflated to its end, where its checksum is."""

    _codec: PackedRows

    def __init__(self, file: PictureFile, page: Any, codec: PackedRows) -> None:
        super().__init__(file, page, codec)
        self.block_rows = 1

    def ranges(self, region: Region) -> Ranges:
        return no_ranges()

    def decode(self, region: Region, data: Bytes) -> Array:
        (values,) = self._values(region, region[2])
        return values

    def blocks(self, rows: int) -> Iterator[Array]:
        return self._values((0, 0, self.height, self.width), rows)

    def _values(self, region: Region, step: int) -> Iterator[Array]:
        (top, left, height, width), codec = region, self._codec
        streams = [self._rows(plane, top, top + height) for plane in range(len(self._sizes))]
        for first in range(0, height, step):
            planes = np.empty((len(streams), min(step, height - first), width, codec.samples), self.dtype)
            for out, stream in zip(planes, streams, strict=True):
                for row in out:
                    row[...] = codec.values(next(stream), left + width)[0, left:]
            yield _samples_last(planes)

    def _rows(self, plane: int, top: int, bottom: int) -> Iterator[Bytes]:
        codec = self._codec
        for strip in range(top // codec.rows, -(-bottom // codec.rows)):
            start, end = strip * codec.rows, min((strip + 1) * codec.rows, self.height)
            inflater, wanted = Inflater(self._pieces(plane, strip), "TIFF"), range(max(top, start), min(bottom, end))
            inflater.skip((wanted.start - start) * codec.row_bytes)
            for row in wanted:
                packed = inflater.read(codec.row_bytes)
                if row == wanted[-1]:
                    inflater.skip((end - wanted.stop) * codec.row_bytes)
                    inflater.finish()
                yield np.frombuffer(packed, np.uint8)[np.newaxis]

    def _pieces(self, plane: int, strip: int) -> Iterator[bytes]:
        start, size = int(self._offsets[plane, strip, 0]), int(self._sizes[plane, strip, 0])
        with self._file.long_stream() as stream:
            stream.seek(start)
            for at in range(0, size, _INPUT_BYTES):
                yield stream.read(min(_INPUT_BYTES, size - at))


def page_of(file: PictureFile, page: Any) -> Page:
    """The reader of a page that tifffile has parsed. The file must still be open."""
    _check_tags(page)
    if page.dtype is None or page.dtype.kind not in "buif" or not isinstance(page.bitspersample, int):
        kind = getattr(page.sampleformat, "name", page.sampleformat)
        raise BadPicture(f"TIFF samples of {page.bitspersample} bits and the format {kind} are not supported", CONVERT)
    if page.imagedepth > 1:
        raise BadPicture(f"the TIFF is a volume of {page.imagedepth} planes in one page", "Save it as an npy file.")
    if min(page.imagelength, page.imagewidth, page.samplesperpixel) < 1:
        raise BadPicture(f"the TIFF header gives a size of {page.imagewidth}x{page.imagelength}")
    rows, width = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
    codec = codec_of(page, rows or page.imagelength, width, page.samplesperpixel if page.planarconfig == 1 else 1)
    if page.is_tiled:
        check_limit(limits.PIXELS, codec.rows * codec.width)
    if isinstance(codec, PackedRows) and not page.is_tiled and all(page.dataoffsets):
        if codec.compression == RAW:
            return _PlainStrips(file, page, codec)
        if codec.compression in DEFLATES and codec.rows * codec.row_bytes > _TALL_BYTES and not codec.is_reversed:
            return _TallStrips(file, page, codec)
    return Page(file, page, codec)


def _check_tags(page: Any) -> None:
    form, handle = page.parent.tiff, page.parent.filehandle
    handle.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    size = 12 if form.tagnosize == 2 else 20
    codes = np.frombuffer(handle.read(count * size), f"{form.byteorder}u2")[:: size // 2].tolist()
    if lost := [code for code in codes if code in _VITAL_TAGS and code not in page.tags]:
        raise BadPicture(f"the TIFF is truncated or damaged: its tag {lost[0]} cannot be read")


def _samples_last(planes: Array) -> Array:
    """(planes, height, width, samples), of which either the first or the last axis has one entry."""
    return np.asarray(planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0))
