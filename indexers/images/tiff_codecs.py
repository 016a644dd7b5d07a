"""From the strips or tiles of a TIFF page to their values.

tifffile leaves LZW, JPEG and fax to imagecodecs, which is optional. So the common codecs are always run by the libtiff
in Pillow, and the pixels do not depend on what is installed. It is handed the segments as the strips of a plain
picture, and so knows nothing of bands, sample types or byte order.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from indexers.arena import Array, Bytes
from indexers.images import jpeg, pillow
from indexers.images.errors import CONVERT, BadPicture, decoding, rare_codecs
from indexers.images.samples import unpacked

RAW, OLD_JPEG, JPEG, DEFLATES = 1, 6, 7, (8, 32946)
_FAXES = (2, 3, 4, 32771)
_OF_BYTES = (RAW, 5, *DEFLATES, 32773, 34925, 50000)  # also LZW, PackBits, LZMA and Zstandard
_NO_PREDICTOR, _DIFFERENCES, _FLOAT_DIFFERENCES = 1, 2, 3

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_OFFSETS, _SAMPLES, _STRIP_ROWS, _SIZES, _EXTRA_SAMPLES = 273, 277, 278, 279, 338
_FAX_OPTIONS, _JPEG_TABLES, _SUBSAMPLING = (292, 293), 347, 530
GREY, RGB, CMYK, YCBCR = 1, 2, 5, 6

_REVERSED_BITS = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little"))

Tags = Mapping[int, int | Sequence[int] | bytes]


class Codec(ABC):
    """How a page's segments are stored. Each has `rows` of `width` pixels with `samples` values."""

    def __init__(self, page: Any, rows: int, width: int, samples: int) -> None:
        self.compression, self.rows, self.width, self.samples = int(page.compression), rows, width, samples
        self.bits, self.dtype = int(page.bitspersample), np.dtype(np.uint8 if page.dtype == bool else page.dtype)
        self.row_bytes = -(-width * samples * self.bits // 8)

    @abstractmethod
    def decode(self, segments: Sequence[Bytes], numbers: Sequence[int], rows: int, width: int) -> Array:
        """At least the first `width` columns of the segments, one under the other. They have `rows` in all."""

    def _by_libtiff(self, segments: Sequence[Bytes], rows: int, tags: Tags) -> Any:
        shape = {_HEIGHT: rows, _STRIP_ROWS: self.rows, _COMPRESSION: self.compression, _PHOTOMETRIC: GREY, _BITS: 8}
        with pillow.opened(_tiff_of(segments, {**shape, **tags}), "TIFF") as image:
            return pillow.loaded(image)


class PackedRows(Codec):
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


class Jpegs(Codec):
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
            jpeg.check_complete(segment.data)
        if not self._is_tiled and sum(jpeg.read_frame(segment.data)[3] for segment in segments) < rows:
            raise BadPicture("the TIFF is damaged: its pixels end before its last row")
        return np.atleast_3d(np.asarray(self._by_libtiff(segments, rows, self._tags)))


class Rare(Codec):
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


def codec_of(page: Any, rows: int, width: int, samples: int) -> Codec:
    bits, compression = page.bitspersample, page.compression
    if compression == JPEG and bits == 8 and samples <= 4 and page.jpegheader is None:
        return Jpegs(page, rows, width, samples)
    if bits == 8 * page.dtype.itemsize:
        is_plain = compression == RAW or page.predictor in (_NO_PREDICTOR, _DIFFERENCES, _FLOAT_DIFFERENCES)
    else:
        is_plain = bits < 16 and page.dtype.kind in "bu" and page.predictor == _NO_PREDICTOR
    if (is_plain and compression in _OF_BYTES) or (compression in _FAXES and bits == samples == 1):
        return PackedRows(page, rows, width, samples)
    return Rare(page, rows, width, samples)


def _tiff_of(strips: Sequence[Bytes], tags: Tags) -> bytes:
    sizes = np.array([len(strip) for strip in strips])
    end = 8 + int(sizes.sum())
    placed: Tags = {_OFFSETS: (8 + sizes.cumsum() - sizes).tolist(), _SIZES: sizes.tolist()}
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
