"""The stored values of one page of a TIFF. Only the strips or tiles under a region are read and decoded.

tifffile leaves LZW, JPEG and fax to imagecodecs, which is optional. So the common codecs are always run by the libtiff
in Pillow, and the pixels do not depend on what is installed. It is handed the segments as the strips of a plain
picture, and so knows nothing of bands, sample types or byte order.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from indexers.base import limits
from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.jpeg import markers
from indexers.codecs.pictures import pillow
from indexers.codecs.pictures.readers import (
    CONVERT,
    PictureFile,
    Ranges,
    Region,
    check_limit,
    decoding,
    no_ranges,
    rare_codecs,
)
from indexers.codecs.pictures.samples import Inflater, copy_pixels, unpacked

RAW, OLD_JPEG, _JPEG, _DEFLATES = 1, 6, 7, (8, 32946)
_FAXES = (2, 3, 4, 32771)
_OF_BYTES = (RAW, 5, *_DEFLATES, 32773, 34925, 50000)  # also LZW, PackBits, LZMA and Zstandard
_NO_PREDICTOR, _DIFFERENCES, _FLOAT_DIFFERENCES = 1, 2, 3

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_OFFSETS, _SAMPLES, _STRIP_ROWS, _SIZES, _EXTRA_SAMPLES = 273, 277, 278, 279, 338
_FAX_OPTIONS, _JPEG_TABLES, _SUBSAMPLING = (292, 293), 347, 530
GREY, RGB, CMYK, YCBCR = 1, 2, 5, 6

_REVERSED_BITS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little"))

_Tags = Mapping[int, int | Sequence[int] | bytes]

# The tags that say what the pixels are. tifffile passes over one that it cannot read, and takes its default.
_VITAL_TAGS = frozenset({256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 317, 320, 338, 339, 347})
_VITAL_TAGS |= {322, 323, 324, 325}
_NO_DATA = 42113
_TALL_BYTES = 2**24  # a deflated strip of more is inflated a piece at a time
_WORTH_SKIPPING = 2**12  # bytes between the wanted parts of two plain rows
_INPUT_BYTES = 2**16  # zlib copies what it has not used yet, after each row


class _Codec(ABC):
    """How a page's segments, its strips or tiles, are stored. Each has `rows` of `width` pixels of `samples` values."""

    def __init__(self, page: Any, rows: int, width: int, samples: int) -> None:
        self.compression, self.rows, self.width, self.samples = int(page.compression), rows, width, samples
        self.bits, self.dtype = int(page.bitspersample), np.dtype(np.uint8 if page.dtype == bool else page.dtype)
        self.row_bytes = -(-width * samples * self.bits // 8)

    @abstractmethod
    def decode(self, segments: Sequence[Bytes], numbers: Sequence[int], rows: int, width: int) -> Array:
        """At least the first `width` columns of the segments, one under the other. They have `rows` in all."""

    def _by_libtiff(self, segments: Sequence[Bytes], rows: int, tags: _Tags) -> Any:
        shape = {_HEIGHT: rows, _STRIP_ROWS: self.rows, _COMPRESSION: self.compression, _PHOTOMETRIC: GREY, _BITS: 8}
        with pillow.opened(_tiff_of(segments, {**shape, **tags}), "TIFF") as image:
            return pillow.loaded(image)


class _PackedRows(_Codec):
    """Rows of bytes, plain or compressed."""

    def __init__(self, page: Any, rows: int, width: int, samples: int) -> None:
        super().__init__(page, rows, width, samples)
        self._stored, self.is_reversed = self.dtype.newbyteorder(page.parent.byteorder), page.fillorder == 2
        self._predictor = _NO_PREDICTOR if self.compression in (RAW, *_FAXES) else page.predictor
        self._fax_options = {code: int(page.tags[code].value) for code in _FAX_OPTIONS if code in page.tags}

    def decode(self, segments: Sequence[Bytes], numbers: Sequence[int], rows: int, width: int) -> Array:
        segments = [self.in_order(segment) for segment in segments]
        if self.compression == RAW:
            packed = np.concatenate(segments)
        elif self.compression in _FAXES:
            image = self._by_libtiff(segments, rows, {_WIDTH: self.width, _BITS: 1, **self._fax_options})
            packed = np.frombuffer(image.tobytes(), np.uint8)
        else:
            packed = np.asarray(self._by_libtiff(segments, rows, {_WIDTH: self.row_bytes}))
        return self.values(packed.reshape(rows, self.row_bytes), width)

    def in_order(self, data: Bytes) -> Bytes:
        """Stored bytes with their high bit first."""
        return _REVERSED_BITS[data] if self.is_reversed else data

    def values(self, packed: Bytes, width: int) -> Array:
        """The first `width` pixels of rows of bytes."""
        rows, itemsize = len(packed), self.dtype.itemsize
        if self._predictor == _FLOAT_DIFFERENCES:  # of bytes, with those of equal weight side by side
            summed = packed.reshape(rows, -1, self.samples).cumsum(axis=1, dtype=np.uint8)
            weights = summed.reshape(rows, itemsize, -1)[..., : width * self.samples]
            joined = np.stack(list(weights.swapaxes(0, 1)), axis=2)
            return joined.view(self.dtype.newbyteorder(">")).reshape(rows, width, self.samples)
        values = unpacked(packed, width * self.samples, self.bits, self._stored).reshape(rows, width, self.samples)
        if self._predictor == _DIFFERENCES:
            unsigned = np.dtype(f"u{itemsize}")
            differences = values.view(unsigned.newbyteorder(values.dtype.byteorder))
            return differences.cumsum(axis=1, dtype=unsigned).view(self.dtype)
        return values


class _Jpegs(_Codec):
    """Segments that are 8-bit JPEGs."""

    def __init__(self, page: Any, rows: int, width: int, samples: int) -> None:
        super().__init__(page, rows, width, samples)
        # Only YCbCr is converted. Any other samples get a name under which Pillow leaves them alone.
        photometric = YCBCR if page.photometric == YCBCR and samples == 3 else (GREY, GREY, RGB, CMYK)[samples - 1]
        self._tags: dict[int, int | Sequence[int] | bytes] = {_WIDTH: width, _SAMPLES: samples}
        self._tags[_PHOTOMETRIC], self._is_tiled = photometric, page.is_tiled
        if samples == 2:
            self._tags[_EXTRA_SAMPLES] = 2
        if page.jpegtables:
            self._tags[_JPEG_TABLES] = page.jpegtables
        if photometric == YCBCR and page.subsampling:
            self._tags[_SUBSAMPLING] = page.subsampling

    def decode(self, segments: Sequence[Bytes], numbers: Sequence[int], rows: int, width: int) -> Array:
        # libtiff would make up what is missing. A tile at an edge may lack its padding.
        for segment in segments:
            markers.check_complete(segment.data)
        if not self._is_tiled and sum(markers.read_frame(segment.data)[3] for segment in segments) < rows:
            raise BadPicture("the TIFF is damaged: its pixels end before its last row")
        return np.atleast_3d(np.asarray(self._by_libtiff(segments, rows, self._tags)))


class _RareCodec(_Codec):
    """Whatever else tifffile reads with imagecodecs."""

    def __init__(self, page: Any, rows: int, width: int, samples: int) -> None:
        super().__init__(page, rows, width, samples)
        name = getattr(page.compression, "name", None)
        if name is None:
            raise BadPicture(f"the TIFF has the unknown compression {self.compression}", CONVERT)
        rare_codecs(
            f"a TIFF of {self.bits}-bit samples with the compression {name} and the predictor {page.predictor:d}"
        )
        self._decode, self._tables = page.decode, {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}

    def decode(self, segments: Sequence[Bytes], numbers: Sequence[int], rows: int, width: int) -> Array:
        out = np.zeros((len(segments), self.rows, self.width, self.samples), self.dtype)
        with decoding("TIFF"):
            for place, segment, number in zip(out, segments, numbers, strict=True):
                (values,) = self._decode(segment.tobytes(), number, **self._tables)[0]
                place[: values.shape[0], : values.shape[1]] = values  # one at an edge may lack its padding
        return out.reshape(-1, self.width, self.samples)[:rows]


def _codec_of(page: Any, rows: int, width: int, samples: int) -> _Codec:
    bits, compression = page.bitspersample, page.compression
    if compression == _JPEG and bits == 8 and samples <= 4 and page.jpegheader is None:
        return _Jpegs(page, rows, width, samples)
    if bits == 8 * page.dtype.itemsize:
        is_plain = compression == RAW or page.predictor in (_NO_PREDICTOR, _DIFFERENCES, _FLOAT_DIFFERENCES)
    else:
        is_plain = bits < 16 and page.dtype.kind in "bu" and page.predictor == _NO_PREDICTOR
    if (is_plain and compression in _OF_BYTES) or (compression in _FAXES and bits == samples == 1):
        return _PackedRows(page, rows, width, samples)
    return _RareCodec(page, rows, width, samples)


def _tiff_of(strips: Sequence[Bytes], tags: _Tags) -> bytes:
    """A TIFF file with these tags and strips, for libtiff to decompress."""
    sizes = np.array([len(strip) for strip in strips])
    end = 8 + int(sizes.sum())
    placed: _Tags = {_OFFSETS: (8 + sizes.cumsum() - sizes).tolist(), _SIZES: sizes.tolist()}
    entries, long_values = [], b""
    for code, value in sorted({**tags, **placed}.items()):
        kind, content = (7, value) if isinstance(value, bytes) else (4, np.array(value, "<u4").tobytes())
        count = len(content) if isinstance(value, bytes) else len(content) // 4
        if len(content) > 4:
            content, long_values = struct.pack("<I", end + len(long_values)), long_values + content
        entries.append(struct.pack("<HHI4s", code, kind, count, content))
    header = b"II*\0" + struct.pack("<I", end + len(long_values))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    parts: list[bytes | memoryview] = [header, *(strip.data for strip in strips), long_values, directory]
    return b"".join(parts)


class Page:
    """The reader of one page. It has one plane with all samples or a plane for each, and each is a grid of segments.

    Tiles that a GeoTIFF leaves out get its value for no data.
    """

    def __init__(self, file: PictureFile, page: Any, codec: _Codec, block_rows: int) -> None:
        self.height, self.width, self.samples = page.imagelength, page.imagewidth, page.samplesperpixel
        self.dtype, self.block_rows, self._file, self._codec = codec.dtype, block_rows, file, codec
        self._is_tiled = page.is_tiled
        grid = (self.samples // codec.samples, -(-self.height // codec.rows), -(-self.width // codec.width))
        count = math.prod(grid)
        if (listed := min(len(page.dataoffsets), len(page.databytecounts))) < count:
            raise BadPicture(f"the TIFF is damaged: it lists {listed:,} of its {count:,} strips or tiles")
        self._offsets = np.array(page.dataoffsets[:count], np.int64).reshape(grid)
        self._sizes = np.array(page.databytecounts[:count], np.int64).reshape(grid)
        self._fill = page.nodata
        if codec.compression == RAW:
            self._settle_plain_sizes(is_stated=page.is_tiled or _SIZES in page.tags)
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
                segment = values[place * codec.rows : (place + 1) * codec.rows]
                part = segment[max(-y, 0) : height - y, max(-x, 0) : width - x]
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
        """The count of rows in the segments at these places down the grid. Tiles are padded, and strips are not."""
        rows = self._codec.rows
        return np.full_like(ys, rows) if self._is_tiled else np.minimum(rows, self.height - ys * rows)

    def _settle_plain_sizes(self, is_stated: bool) -> None:
        """Work out the sizes of uncompressed segments, which some writers give too large or not at all."""
        needed = self._rows_in(np.arange(self._sizes.shape[1]))[:, np.newaxis] * self._codec.row_bytes
        if is_stated and ((self._sizes > 0) & (self._sizes < needed)).any():
            raise BadPicture("the TIFF is damaged: its pixels end before its last row")
        self._sizes = np.where(self._offsets > 0, needed, 0)

    def _check_extents(self, may_be_sparse: bool) -> None:
        """Refuse segments that are missing or cut short. Only GDAL leaves some out, where they hold no data."""
        self._sizes[self._offsets == 0] = 0
        if not may_be_sparse and not self._sizes.all():
            missing = np.count_nonzero(self._sizes == 0)
            raise BadPicture(f"the TIFF is damaged: {missing:,} of its strips or tiles were never written")
        if min(self._offsets.min(), self._sizes.min()) < 0 or (self._sizes > self._file.size - self._offsets).any():
            raise self._file.truncated()


class _PlainStrips(Page):
    """Uncompressed strips. Each row is read where it lies, and of a wide one only the part under the region."""

    _codec: _PackedRows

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
        """The first column that is read, which starts a byte, and the count of columns."""
        _, left, _, width = region
        if (self.width - width) * self._codec.samples * self._codec.bits // 8 < _WORTH_SKIPPING:
            return 0, self.width
        return left - left % 8, width + left % 8


class _TallStrips(Page):
    """Deflated strips that are too large to hold. One under a region is inflated to its end, where its checksum is."""

    _codec: _PackedRows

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
    codec = _codec_of(page, rows or page.imagelength, width, page.samplesperpixel if page.planarconfig == 1 else 1)
    if page.is_tiled:
        check_limit(limits.PIXELS, codec.rows * codec.width)
    if isinstance(codec, _PackedRows) and not page.is_tiled and all(page.dataoffsets):
        if codec.compression == RAW:
            return _PlainStrips(file, page, codec, block_rows=1)
        if codec.compression in _DEFLATES and codec.rows * codec.row_bytes > _TALL_BYTES and not codec.is_reversed:
            return _TallStrips(file, page, codec, block_rows=1)
    return Page(file, page, codec, block_rows=codec.rows)


def _check_tags(page: Any) -> None:
    form, handle = page.parent.tiff, page.parent.filehandle
    handle.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, handle.read(form.tagnosize))
    size = 12 if form.tagnosize == 2 else 20
    codes = np.frombuffer(handle.read(count * size), f"{form.byteorder}u2")[:: size // 2].tolist()
    if lost := [code for code in codes if code in _VITAL_TAGS and code not in page.tags]:
        raise BadPicture(f"the TIFF is truncated or damaged: its tag {lost[0]} cannot be read")


def _samples_last(planes: Array) -> Array:
    """(height, width, samples) from (planes, height, width, samples), which has one plane or one sample."""
    return np.asarray(planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0))
