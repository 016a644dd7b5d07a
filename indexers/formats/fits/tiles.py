"""Decoding one tile at a time on the host: every codec, fall-back tiles, and any shape of tile."""

import itertools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.codecs.records import NOT_QUANTISED, RANDOM_COUNT, TILE
from indexers.codecs.rice import dither_table, expand_tile
from indexers.formats.arrays.series import Form
from indexers.formats.fits.hdus import NUMBER_TYPES, POINTER_TYPES
from indexers.formats.fits.tiling import DATA_COLUMNS
from indexers.storage.files import File

_INTEGERS = {1: "u1", 2: ">i2", 4: ">i4", 8: ">i8"}


@dataclass
class TileReader:
    """Reads the stored values of one compressed image, before BSCALE, BZERO and BLANK."""

    file: File
    form: Form
    entry: Any  # an ENTRY
    details: Any  # DETAILS
    shape: list[int]
    tile_shape: list[int]
    blame: Callable[[int, str], DataError]
    nbytes: int = 0  # read so far

    def box(self, low: list[int], high: list[int]) -> Array:
        out = np.empty(np.subtract(high, low), self.form["stored"])
        axes = [range(a // step, (b - 1) // step + 1) for a, b, step in zip(low, high, self.tile_shape, strict=True)]
        grid = [-(-length // step) for length, step in zip(self.shape, self.tile_shape, strict=True)]
        for position in itertools.product(*axes):
            corner = np.multiply(position, self.tile_shape)
            shape = np.minimum(self.tile_shape, self.shape - corner).tolist()
            paste(self.tile(int(np.ravel_multi_index(position, grid)), shape), (corner - low).tolist(), out)
        return out

    def tile(self, number: int, shape: list[int]) -> Array:
        tiling = self.form["tiling"]
        row = self._read(number * tiling["row_nbytes"], tiling["row_nbytes"])
        try:
            return self._decode(number, row, shape).reshape(shape)
        except (ValueError, zlib.error) as error:
            raise self.blame(number, f"the tile is damaged: {error}") from None

    def _decode(self, number: int, row: bytes, shape: list[int]) -> Array:
        codec, tiling, count = self.form["encoding"], self.form["tiling"], math.prod(shape)
        quantisation = tiling["quantisation"]
        stored: np.dtype[Any] = np.dtype(self.form["stored"])
        for column in DATA_COLUMNS:
            if len(cell := self._cell(row, column, count)):
                break
        else:
            raise ValueError("it is empty")
        if column == "GZIP_COMPRESSED_DATA":
            return _numbers(_gunzip(cell, count), count, stored.kind == "f").astype(stored)
        if column == "UNCOMPRESSED_DATA":
            return cell.astype(stored)

        if codec in ("GZIP_1", "GZIP_2", "NOCOMPRESS"):
            data = cell.view(np.uint8) if codec == "NOCOMPRESS" else _gunzip(cell, count)
            if codec == "GZIP_2" and len(data) % count == 0:  # all first bytes, then all second bytes, and so on
                data = data.reshape(-1, count).T.reshape(-1)
            values = _numbers(data, count, stored.kind == "f" and quantisation == NOT_QUANTISED)
        elif codec == "RICE_1":
            values = expand_tile(cell.view(np.uint8), count, tiling["bytepix"], tiling["block"])
        else:
            values = _through_astropy(self.form, cell, shape)
            if codec == "PLIO_1" and stored == np.int16 and self.entry["zero"] == 2**15:
                values = values.astype(np.int64) - 2**15  # PLIO has no negative numbers, so cfitsio adds BZERO first
            if stored.kind != "f":  # lossy HCOMPRESS may overshoot
                values = values.astype(np.int64).clip(np.iinfo(stored).min, np.iinfo(stored).max)

        null = self._number(row, "ZBLANK", self.details["null"])
        if quantisation != NOT_QUANTISED:
            return self._dequantise(values.astype(np.int32).reshape(-1), number, row, null, stored)
        if "ZBLANK" in self.form["tiling"]["columns"] and stored.kind != "f":
            values = np.where(values == null, self.entry["blank"], values)
        return values.astype(stored)

    def _dequantise(self, integers: Array, number: int, row: bytes, null: int, stored: np.dtype[Any]) -> Array:
        from indexers.codecs.rice_kernels import dequantise

        tile, out = np.zeros(1, TILE)[0], np.empty(len(integers), stored)
        tile["scale"] = self._number(row, "ZSCALE", self.details["scale"])
        tile["zero"] = self._number(row, "ZZERO", self.details["zero"])
        tile["null"], tile["seed"] = null, (number + self.details["seed"] - 1) % RANDOM_COUNT
        quantisation = self.form["tiling"]["quantisation"]
        dequantise(integers, 0, len(out), tile, quantisation, dither_table(), out.view(np.uint8), out.itemsize)
        return out

    def _number(self, row: bytes, name: str, default: Any) -> Any:
        column = self.form["tiling"]["columns"].get(name)
        return np.frombuffer(row, NUMBER_TYPES[column[2]], 1, column[0])[0] if column else default

    def _cell(self, row: bytes, name: str, pixel_count: int) -> Array:
        if not (column := self.form["tiling"]["columns"].get(name)):
            return np.empty(0, np.uint8)
        count, start = np.frombuffer(row, POINTER_TYPES[column[1]], 2, column[0]).tolist()
        dtype, start = np.dtype(NUMBER_TYPES[column[2]]), start + int(self.details["heap_start"])
        nbytes = count * dtype.itemsize
        if count and (start + nbytes > int(self.entry["nbytes"]) or nbytes > 16 * pixel_count + 2**16):
            raise ValueError("the table gives it an impossible length or place")
        return np.frombuffer(self._read(start, nbytes) if count else b"", dtype)

    def _read(self, start: int, nbytes: int) -> bytes:
        self.nbytes += nbytes
        return self.file.read(int(self.entry["offset"]) + start, nbytes)


def paste(tile: Array, corner: list[int], out: Array) -> None:
    """Copy the part of a tile that lies inside `out`, where its first value belongs at `corner`."""
    axes = list(zip(corner, tile.shape, out.shape, strict=True))
    inside = tuple(slice(max(at, 0), at + length) for at, length, _ in axes)
    out[inside] = tile[tuple(slice(max(-at, 0), room - at) for at, _, room in axes)]


def _gunzip(cell: Array, count: int) -> Array:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    data = stream.decompress(cell.tobytes(), 8 * count + 1)
    if not stream.eof:
        raise ValueError("its gzip stream is cut short or too long")
    return np.frombuffer(data, np.uint8)


def _numbers(data: Array, count: int, floats: bool) -> Array:
    """The `count` numbers in some bytes. Writers differ in their width, so it is taken from the length."""
    size, rest = divmod(len(data), count)
    if rest or size not in ((4, 8) if floats else _INTEGERS):
        raise ValueError(f"it has {len(data):,} bytes for {count:,} pixels")
    return np.ascontiguousarray(data).view(f">f{size}" if floats else _INTEGERS[size])


def _through_astropy(form: Form, cell: Array, shape: list[int]) -> Array:
    # The public interface can neither read from our descriptors nor give values before they wrap around.
    from astropy.io.fits.hdu.compressed import _codecs
    from astropy.io.fits.hdu.compressed._compression import CfitsioException

    count = math.prod(shape)
    if form["encoding"] == "PLIO_1":
        cell = cell.astype(np.int16)
        _check_plio(cell)
        codec = _codecs.PLIO1(tilesize=count)
    else:
        # The C code trusts the sizes in the stream.
        sizes = [int.from_bytes(cell.tobytes()[at : at + 4], "big") for at in (2, 6)]
        if cell.nbytes < 25 or math.prod(sizes) != count:
            raise ValueError(f"it does not hold {count:,} pixels")
        codec = _codecs.HCompress1(scale=0, smooth=form["tiling"]["smooth"], bytepix=8, nx=sizes[0], ny=sizes[1])
    try:
        return np.asarray(codec.decode(cell))[:count]
    except CfitsioException as error:
        raise ValueError(str(error)) from None


def _check_plio(words: Array) -> None:
    """Refuse a line list with a wrong length or header size, both of which the C code trusts."""
    head = words[:5].tolist()
    if len(head) < 5 or (head[2] if head[2] > 0 else (head[4] << 15) + head[3]) > len(words) or head[1] < 0:
        raise ValueError("its PLIO line list is cut short")
