"""TIFF: which pages make the picture, and what their samples mean. tifffile reads the file's structure."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from indexers.base import limits
from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.pictures import pillow
from indexers.codecs.pictures.headers import FIRST_SWAPPED, as_stored, turn
from indexers.codecs.pictures.readers import (
    CONVERT,
    Extras,
    PictureFile,
    PictureReader,
    Ranges,
    Region,
    check_limit,
    cropped,
    decoding,
    usable_profile,
)
from indexers.codecs.pictures.samples import as_rgb, dense, stretched, through_palette
from indexers.codecs.pictures.tiff_pages import CMYK, GREY, OLD_JPEG, RAW, RGB, YCBCR, page_of

_WHITE_IS_ZERO, _PALETTE, _LAB = 0, 3, 8
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, GREY: 1, RGB: 3, _PALETTE: 1, CMYK: 4, YCBCR: 3, _LAB: 3}
_PHOTOMETRIC, _ORIENTATION = 262, 274
_GEO_TAGS = (33550, 33922, 34264)  # a scale, tie points or a matrix
_PREMULTIPLIED, _THUNDERSCAN = 1, 32809
_SURELY_BANDS = 16  # an axis of no more than this is not a picture's height or width

_is_parsing = ContextVar("is_parsing", default=False)
# tifffile would log each oddity again for every sample. Those that matter are errors here.
logging.getLogger("tifffile").addFilter(lambda _record: not _is_parsing.get())


class Tiff(PictureReader):
    """The first page of a TIFF, or the pages that the file calls its channels. Its orientation is always applied.

    Pages are channels if the ImageJ, OME or tifffile metadata says so, and then those of the first time and depth are
    taken. An array of three unnamed axes, as scikit-image writes it, has its bands first or last. If it has over 16 of
    them, they could as well be a side or frames, and `check_flat` refuses it.
    """

    def __init__(self, file: PictureFile) -> None:
        super().__init__(file)
        with parsed(file) as tiff:
            first = tiff.pages.first
            self._orientation = int(turned) if (turned := first.tags.valueof(_ORIENTATION)) in range(1, 9) else 1
            self._unnamed = _unnamed_shape(tiff)
            pages, self._pages_are_rows = ([first], False) if self._unnamed else _pages_of_picture(tiff)
            self._take_meaning(first, is_alone=len(pages) == 1)
            self._has_frames = _has_further_pages(tiff, len(pages))
            self._profile, self._measures = usable_profile(first.iccprofile), _measures_of(first)
            self._pages = [] if self._needs_pillow(first) else [page_of(file, page) for page in pages]
            self._size, samples = (first.imagelength, first.imagewidth), first.samplesperpixel * len(pages)
        if len({(page.height, page.width, page.samples, page.dtype) for page in self._pages}) > 1:
            raise BadPicture("the pages that hold the TIFF's channels differ in size or type", CONVERT)
        if self._pages_are_rows:
            self._size, samples = (len(pages), self._size[0]), self._size[1]
        elif self._pages:
            self.block_rows = math.lcm(*(page.block_rows for page in self._pages))
        if self._pages:
            self.dtype = self._pages[0].dtype
        self.height, self.width = self._size[::-1] if self._orientation >= FIRST_SWAPPED else self._size
        self.channels = min(self._colour_samples, 3) if self.is_ordinary else samples
        decoded_at_once = self._size[1] * min(self._size[0], self.block_rows or self._size[0]) * samples
        check_limit(limits.EXPANDED_BYTES, decoded_at_once * self.dtype.itemsize)

    def _take_meaning(self, page: Any, is_alone: bool) -> None:
        """Note what the samples stand for. Those past the colours are bands, unless they are one alpha."""
        self._photometric, self._bits, extras = page.photometric, page.bitspersample, page.extrasamples
        if _PHOTOMETRIC not in page.tags and page.compression != OLD_JPEG and self._bits != 1:
            self._photometric = GREY
        if self._photometric == YCBCR and page.samplesperpixel == 1:
            self._photometric = GREY
        self._colour_samples = _COLOUR_SAMPLES.get(self._photometric, 0) if is_alone else 0
        further = page.samplesperpixel - self._colour_samples
        self._has_alpha = further == 1 and (extras[0] != 0 if extras else self._photometric == RGB)
        self._is_premultiplied = self._has_alpha and tuple(extras[:1]) == (_PREMULTIPLIED,)
        is_picture = self._colour_samples > 0 and (further == 0 or self._has_alpha)
        depths = range(1, 9) if self._photometric in (_WHITE_IS_ZERO, GREY, RGB, _PALETTE) else (8,)
        self.is_ordinary = is_picture and page.sampleformat in (1, 4) and self._bits in depths
        if is_picture and self._photometric in (GREY, RGB) and isinstance(self._bits, int):
            self.colours, self.white = self._colour_samples, 2**self._bits - 1
        if self.is_ordinary and self._photometric == _PALETTE:
            self._palette = (page.colormap.T >> 8).astype(np.uint8)

    def _needs_pillow(self, page: Any) -> bool:
        """Whether it is of an old kind of ordinary picture that only libtiff puts together, and only whole."""
        converts = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS and page.axes == "YXS" and page.shape[2] == 3
        is_old = page.compression in (OLD_JPEG, _THUNDERSCAN) or (self._photometric == YCBCR and not converts)
        is_subsampled = page.is_subsampled or page.compression == OLD_JPEG
        if is_old and is_subsampled and (page.compression == RAW or not self.is_ordinary):
            raise BadPicture("a TIFF with subsampled chroma is read only if it is compressed 8-bit colour", CONVERT)
        return bool(is_old and self.is_ordinary)

    def check_flat(self) -> None:
        if self._unnamed:
            raise BadPicture(
                f"the TIFF holds an array of shape {self._unnamed}, and does not say which axis has frames or bands",
                'Declare a volume with gd.Image(axes="DHW"). Or write it with metadata={"axes": "CYX"} or "YXC" for '
                'bands, or "TYX" to read only the first frame.',
            )

    def ranges(self, region: Region) -> Ranges:
        if not self._pages:
            return super().ranges(region)
        pages, part = self._parts(region)
        offsets, sizes = zip(*(page.ranges(part) for page in pages), strict=True)
        return np.concatenate(offsets), np.concatenate(sizes)

    def decode(self, region: Region, data: Bytes, mask: bool) -> Array:
        if not self._pages:
            return cropped(np.atleast_3d(pillow.decode(data.data, "TIFF", mask)), region)
        return turn(self._delivered(self._values(region, data), mask), self._orientation)

    def blocks(self, rows: int, mask: bool) -> Iterator[Array]:
        if self._orientation != 1 or self._pages_are_rows or not self._pages:
            yield from super().blocks(rows, mask)
            return
        unit = self.block_rows or self.height
        for parts in zip(*(page.blocks(max(rows // unit, 1) * unit) for page in self._pages), strict=True):
            yield self._delivered(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2), mask)

    def extras(self, mask: bool) -> Extras:
        lost = {CMYK: "CMYK colours", _LAB: "Lab colours"} | ({_PALETTE: "palette"} if mask else {})
        other = (lost[self._photometric],) if self.is_ordinary and self._photometric in lost else ()
        return Extras(self._has_alpha and self.is_ordinary, 1, self._has_frames, self._profile, other + self._measures)

    def alpha(self) -> Array:
        if not self._pages:
            return pillow.ByPillow(self.file).alpha()
        whole = (0, 0, self.height, self.width)
        values = self._values(whole, self.file.gather(self.ranges(whole)))
        return turn(stretched(values[..., -1], 2**self._bits - 1), self._orientation)

    def _parts(self, region: Region) -> tuple[list[Any], Region]:
        """The pages under a region of the picture, and the region of each."""
        top, left, height, width = as_stored(region, self._orientation, *self._size)
        if self._pages_are_rows:
            return self._pages[top : top + height], (left, 0, width, self.channels)
        return self._pages, (top, left, height, width)

    def _values(self, region: Region, data: Bytes) -> Array:
        """The stored samples under a region, not turned."""
        pages, part = self._parts(region)
        if len(self._pages) == 1:
            return self._pages[0].decode(part, data)
        ends = np.cumsum([page.ranges(part)[1].sum() for page in pages])
        values = [page.decode(part, piece) for page, piece in zip(pages, np.split(data, ends[:-1]), strict=True)]
        return np.stack(values)[..., 0] if self._pages_are_rows else np.concatenate(values, axis=2)

    def _delivered(self, values: Array, mask: bool) -> Array:
        if not self.is_ordinary:
            return values
        if self._photometric in (CMYK, _LAB):
            return _converted(values[..., : self._colour_samples], "CMYK" if self._photometric == CMYK else "LAB")
        if mask:
            return values[..., : self.channels]
        if self._photometric == _PALETTE:
            return through_palette(values[..., 0], self._palette)
        shown = stretched(values, 2**self._bits - 1)
        if self._is_premultiplied:
            shown = _converted(np.dstack((as_rgb(shown), shown[..., -1])), "RGBA", "RGBa")
        return as_rgb(~shown if self._photometric == _WHITE_IS_ZERO else shown)


@contextmanager
def parsed(file: PictureFile) -> Iterator[Any]:
    """The file as tifffile has opened it."""
    token = _is_parsing.set(True)
    try:
        # Other files that an OME-TIFF names are not opened.
        with decoding("TIFF"), file.stream() as stream, tifffile.TiffFile(stream, _multifile=False) as tiff:
            if not tiff.pages:
                raise BadPicture("the TIFF is truncated or damaged: its first page cannot be found")
            yield tiff
    finally:
        _is_parsing.reset(token)


def _pages_of_picture(tiff: Any) -> tuple[list[Any], bool]:
    """The pages that hold the first picture, and whether each is a row of it and not a channel."""
    first = tiff.pages.first
    if not (first.is_shaped or first.is_imagej or first.is_ome) or not (tiff.pages.is_multipage or first.is_imagej):
        return [first], False
    series = tiff.series[0]
    axes, shape = series.axes, series.shape
    # Given an array of three axes and no more, tifffile and scikit-image write a page for each entry of the first.
    if first.is_shaped and len(shape) == 3 and first.shape == shape[1:] and axes in ("QYX", "YXC", "YXS"):
        return pages_at(series, range(shape[0])), axes != "QYX" or _has_bands_last(shape)
    outer = len(shape) - len(first.shape)
    if (at := axes.find("C", 0, outer)) < 0:
        return [first], False
    stride = math.prod(shape[at + 1 : outer])
    return pages_at(series, range(0, shape[at] * stride, stride)), False


def _measures_of(page: Any) -> tuple[str, ...]:
    """A noun for the georeferencing or the pixel size that a page records, as GeoTIFF, ImageJ and OME do."""
    if any(tag in page.tags for tag in _GEO_TAGS):
        return ("the georeferencing",)
    has_size = any(word in page.description for word in ("\nspacing=", "\nunit=", "PhysicalSize"))
    return ("the size of its pixels or voxels",) if has_size else ()


def _has_bands_last(shape: tuple[int, ...]) -> bool:
    """Whether an array that does not name its axes is (height, width, bands), and not (bands, height, width)."""
    return shape[2] < min(shape[:2]) and shape[2] <= _SURELY_BANDS


def _unnamed_shape(tiff: Any) -> tuple[int, ...] | None:
    """The shape of an array of three axes without names, if none is short enough to be surely its bands."""
    first = tiff.pages.first
    if not (first.is_shaped and tiff.pages.is_multipage and tiff.series[0].axes == "QYX"):
        return None
    shape: tuple[int, ...] = tiff.series[0].shape
    return shape if first.shape == shape[1:] and shape[0] > _SURELY_BANDS and not _has_bands_last(shape) else None


def pages_at(series: Any, places: range) -> list[Any]:
    """Some pages of one of tifffile's series, each with all its tags."""
    pages = [series[place] if place < len(series) else None for place in places]
    if any(page is None for page in pages):
        raise BadPicture(f"the TIFF lacks some of the {len(places):,} pages of its picture", CONVERT)
    return [page.aspage() for page in pages if page is not None]


def _has_further_pages(tiff: Any, used: int) -> bool:
    """Whether another picture follows. The smaller copies in a cloud-optimised GeoTIFF do not count."""
    try:
        return not tiff.pages[used].aspage().is_reduced
    except IndexError:
        return False
    except tifffile.TiffFileError:
        return True


def _converted(values: Array, mode: str, packing: str | None = None) -> Array:
    with decoding("TIFF"):
        size = values.shape[1], values.shape[0]
        return pillow.rgb_of(Image.frombytes(mode, size, dense(values).tobytes(), "raw", packing or mode))
