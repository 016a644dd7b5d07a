"""Exports and FITS: the writer of files with one image, and what else a source's files hold."""

import io
import math
import threading
from contextlib import nullcontext
from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.codecs.cards import (
    BLOCK,
    CARD,
    OF_THE_STORAGE,
    Cards,
    Header,
    add_scaling,
    described,
    own_entries,
    padded,
    zero_of,
)
from indexers.codecs.wcs import STATISTICS, take_slice
from indexers.contract import Pixels
from indexers.formats.arrays.series import NO_CHECKSUM
from indexers.formats.arrays.table import SeriesPixels, SeriesRows
from indexers.formats.fits.hdus import Hdu, hdus_of, sum_of
from indexers.formats.fits.series import FitsSeries
from indexers.formats.fits.table import OF_THE_TABLE, header_text, plain_text
from indexers.formats.writers import Buffers, FileWriter, Shape, Trimmings
from indexers.storage.files import File

_RICE_BLOCK = 32
_DITHERING = threading.Lock()  # cfitsio fills its table of random numbers on first use, with no lock of its own
_PUNCTUATION = frozenset(b":;<=>?@[\\]^_`")


class FitsWriter(FileWriter):
    """The writer of files with one image, whose header is the source's with true DATASUM and CHECKSUM cards.

    With "rice", integers of up to 32 bits and quantised floats get Rice. Other floats, and those with an infinity, get
    lossless GZIP_2. What cfitsio could not read as tiles stays uncompressed.
    """

    keeps_headers = True
    quantising = "rice"

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if not (dtype.kind in "iu" or dtype.name in ("float32", "float64")):
            return None
        return "scalar" if shape == () else "array"

    def holds_shape(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and all(shape)

    def file(self, value: Array | bytes, trimmings: Trimmings) -> tuple[str, Buffers]:
        header, others, compress, quantize = trimmings
        array = np.atleast_1d(value)
        return ".fits", _encode(array, header, compress is not None and _can_be_tiled(array), quantize, others)


def _can_be_tiled(array: Array) -> bool:
    """Whether cfitsio reads tiles of this array: not of 64-bit integers, nor with more than three axes."""
    return array.ndim in (2, 3) and (array.dtype.kind == "f" or array.itemsize < 8)


def source_headers(pixels: Pixels) -> list[Cards] | None:
    """The header of each image that is read from FITS, with what the primary header adds to it."""
    if not (isinstance(pixels, SeriesPixels | SeriesRows) and isinstance(series := pixels.series, FitsSeries)):
        return None
    headers = []
    for number, slot in zip(pixels.numbers.tolist(), pixels.slots.tolist(), strict=True):
        cards, form = Cards(header_text(series, number)), series.form(number)
        if form["hdu"] > 0:
            with series.files.open(number) as file:
                primary = Header.read(file, 0, "HDU 0")
            if not primary.get("NAXIS"):  # else its cards are about an image of its own
                inherited = Cards(plain_text(primary))
                inherited.remove(f"{OF_THE_STORAGE}|EXTNAME|EXTVER|NEXTEND")
                cards.inherit(inherited.entries)
        if series.rows:
            take_slice(cards, form["ndim"], slot)
            if series.counts[number] > 1:  # they are those of all planes
                cards.remove(STATISTICS)
        headers.append(cards)
    return [headers[sample] for sample in pixels.samples.tolist()]


def other_hdus(pixels: Pixels) -> list[bytes] | None:
    """The other extensions of each image's file as they are stored, if the images are whole HDUs."""
    if not (isinstance(pixels, SeriesPixels | SeriesRows) and isinstance(series := pixels.series, FitsSeries)):
        return None
    if series.rows:
        return None
    found = []
    for number in pixels.numbers.tolist():
        with series.files.open(number) as file:
            others = (hdu for place, hdu in enumerate(hdus_of(file)) if place not in (0, series.form(number)["hdu"]))
            found.append(b"".join(_checked(file, hdu) for hdu in others))
    return [found[sample] for sample in pixels.samples.tolist()]


def _checked(file: File, hdu: Hdu) -> bytes:
    """An HDU's bytes with their padding, or a DataError if it fails its DATASUM."""
    start = hdu.data_offset - hdu.offset
    data = file.read(hdu.offset, start + padded(hdu.nbytes)).ljust(start + padded(hdu.nbytes), b"\0")
    if hdu.checksum != NO_CHECKSUM and (found := sum_of(np.frombuffer(data, np.uint8)[start:])) != hdu.checksum:
        raise hdu.header.error(f"it is damaged: its data sums to {found}, but DATASUM says {hdu.checksum}")
    return data


def _encode(array: Array, cards: Cards, rice: bool, quantize: float | None, others: bytes) -> list[bytes | Bytes]:
    """The pieces of a file, which ends with the `others` HDUs. With `rice`, floats get GZIP_2 unless quantised."""
    dtype, stored = array.dtype, array
    if zero_of(dtype):
        stored = (array ^ dtype.type(zero_of(dtype))).view("u1" if dtype.itemsize == 1 else f"i{dtype.itemsize}")
    if not rice:
        data = np.ascontiguousarray(stored, stored.dtype.newbyteorder(">")).reshape(-1).view(np.uint8)
        header = described(cards, dtype, array.shape)
        if others:
            header.entries.insert(3 + array.ndim, "EXTEND  =                    T".ljust(CARD))
        return [*_hdu(header, data), others]
    if dtype.kind in "iu":
        header, data = _rice_tiles(stored)
    else:
        header, data = _compressed(stored, None if np.isinf(array).any() else quantize)
    add_scaling(header, dtype)
    if cards.get("EXTNAME"):
        header.remove("EXTNAME")
    header.entries += [entry for entry in own_entries(cards) if not OF_THE_TABLE.fullmatch(entry[:8].rstrip())]
    primary = described(Cards(), np.dtype(np.uint8), ())
    primary.set("EXTEND", True)
    return [*_hdu(primary, np.empty(0, np.uint8)), *_hdu(header, data), others]


def _tile_shape(array: Array) -> tuple[int, ...]:
    """The shape of a tile: a row, or a plane where rows are as short as a picture's channels."""
    axes = 1 if array.shape[-1] >= _RICE_BLOCK else 2
    return (1,) * (array.ndim - axes) + array.shape[-axes:]


def _rice_tiles(array: Array) -> tuple[Cards, Bytes]:
    """The header and data of Rice tiles. astropy's codec frees the GIL, but its tables would take most of the time."""
    from astropy.io.fits.hdu.compressed._codecs import Rice1

    tile = _tile_shape(array)
    size = math.prod(tile)
    codec = Rice1(blocksize=_RICE_BLOCK, bytepix=array.itemsize, tilesize=size)
    tiles = [codec.encode(row) for row in np.ascontiguousarray(array).reshape(-1, size)]
    sizes = np.array(list(map(len, tiles)))
    code, pointer = ("P", ">i4") if sizes.sum() < 2**31 else ("Q", ">i8")
    table = np.column_stack((sizes, sizes.cumsum() - sizes)).astype(pointer)
    cards: dict[str, str | int] = {"XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2, "NAXIS1": table[0].nbytes}
    cards |= {"NAXIS2": len(tiles), "PCOUNT": int(sizes.sum()), "GCOUNT": 1, "TFIELDS": 1}
    cards |= {"TTYPE1": "COMPRESSED_DATA", "TFORM1": f"1{code}B({sizes.max()})", "ZIMAGE": True, "ZTENSION": "IMAGE"}
    cards |= {"ZBITPIX": 8 * array.itemsize, "ZNAXIS": array.ndim}
    cards |= {f"ZNAXIS{axis}": length for axis, length in enumerate(reversed(array.shape), 1)}
    cards |= {"ZPCOUNT": 0, "ZGCOUNT": 1} | {f"ZTILE{axis}": length for axis, length in enumerate(reversed(tile), 1)}
    cards |= {"ZCMPTYPE": "RICE_1", "ZNAME1": "BLOCKSIZE", "ZVAL1": _RICE_BLOCK}
    cards |= {"ZNAME2": "BYTEPIX", "ZVAL2": array.itemsize, "EXTNAME": "COMPRESSED_IMAGE"}
    header = Cards()
    for keyword, value in cards.items():
        header.set(keyword, value)
    return header, np.frombuffer(b"".join([table.tobytes(), *tiles]), np.uint8)


def _compressed(array: Array, quantize: float | None) -> tuple[Cards, Bytes]:
    """The header and data of tiles of floats: Rice if they are quantised, and else GZIP_2."""
    from astropy.io import fits

    rice = quantize is not None
    hdu = fits.CompImageHDU(
        array,
        compression_type="RICE_1" if rice else "GZIP_2",
        tile_shape=_tile_shape(array),
        quantize_level=quantize or 0,
        quantize_method=2 if quantize else -1,  # dithered, with zeros kept exact
        dither_seed=-1,  # from the pixels, not from the clock
    )
    with _DITHERING if quantize else nullcontext():
        hdu.writeto(stream := io.BytesIO())
    written = stream.getbuffer()
    start = bytes(written[: 2 * BLOCK]).index(b"XTENSION")
    header = Cards(bytes(written[start : start + 8 * BLOCK]).decode("latin-1"))
    start += padded(len(str(header)))
    rows, width, heap = (int(header.number(keyword, 0)) for keyword in ("NAXIS2", "NAXIS1", "PCOUNT"))
    data = np.frombuffer(written, np.uint8, rows * width + heap, start)
    # Each gzipped tile has the time of day in its bytes 4 to 7. With Rice, their pointers are the second column.
    pointer = np.dtype(">i8" if "Q" in str(header.get("TFORM1")) else ">i4")
    sizes, offsets = np.ndarray((rows, 2), pointer, data, 2 * pointer.itemsize * rice, (width, pointer.itemsize)).T
    data[rows * width + offsets[sizes > 0, np.newaxis].astype(np.int64) + np.arange(4, 8)] = 0
    return header, data


def _hdu(header: Cards, data: Bytes) -> list[bytes | Bytes]:
    """The pieces of an HDU, with true DATASUM and CHECKSUM cards (Seaman, Pence and Rots 2002)."""
    data_sum = sum_of(data)
    header.set("CHECKSUM", "0" * 16)
    header.set("DATASUM", str(data_sum))
    text = bytearray(str(header).ljust(padded(len(str(header)))), "ascii", "replace")
    at = (len(str(header)) // CARD - 3) * CARD + len("CHECKSUM= '")
    text[at : at + 16] = _as_characters(sum_of(np.frombuffer(text, np.uint8), data_sum) ^ 0xFFFFFFFF)
    return [bytes(text), data, bytes(padded(len(data)) - len(data))]


def _as_characters(value: int) -> bytes:
    """A checksum as the 16 characters of a CHECKSUM card."""
    text = bytearray(16)
    for place, byte in enumerate(value.to_bytes(4, "big")):
        codes = [ord("0") + byte // 4] * 4
        codes[0] += byte % 4
        for first in (0, 2):
            while _PUNCTUATION.intersection(codes[first : first + 2]):
                codes[first], codes[first + 1] = codes[first] + 1, codes[first + 1] - 1
        text[place::4] = codes
    return bytes(text[-1:] + text[:-1])
