"""How a compressed image is cut into tiles, and where its binary table keeps what."""

import math
from typing import Any

import numpy as np

from indexers.codecs.cards import Header, Value
from indexers.codecs.records import DITHER_1, DITHER_2, NO_DITHER, NOT_QUANTISED
from indexers.formats.arrays.series import StoredArray
from indexers.formats.fits.hdus import cell_bytes, column_form

CODECS = ("RICE_1", "GZIP_1", "GZIP_2", "PLIO_1", "HCOMPRESS_1", "NOCOMPRESS")

_QUANTISATIONS = {"NONE": NO_DITHER, "NO_DITHER": NO_DITHER}
_QUANTISATIONS |= {"SUBTRACTIVE_DITHER_1": DITHER_1, "SUBTRACTIVE_DITHER_2": DITHER_2}

# The details of a StoredArray: these, then the tile's shape. Scale, zero and null count where there is no such column.
DETAILS = np.dtype([("heap_start", "<i8"), ("seed", "<i8"), ("scale", "<f8"), ("zero", "<f8"), ("null", "<i8")])
NO_NULL = 2**40  # no tile holds it

DATA_COLUMNS = ("COMPRESSED_DATA", "GZIP_COMPRESSED_DATA", "UNCOMPRESSED_DATA")
_NUMBER_COLUMNS = {"ZSCALE": "ED", "ZZERO": "ED", "ZBLANK": "BIJK"}


def describe_tiling(header: Header, entry: StoredArray, bitpix: int) -> Value:
    """Fill in the encoding and the details of a compressed image, and give its BLANK."""
    shape = entry.shape
    tile = [header.integer(f"ZTILE{axis}", 1 if axis > 1 else shape[-1], least=1) for axis in range(len(shape), 0, -1)]
    tile = [min(pair) for pair in zip(tile, shape, strict=True)]
    row_nbytes, row_count = header.integer("NAXIS1"), header.integer("NAXIS2")
    if (count := math.prod(-(-length // step) for length, step in zip(shape, tile, strict=True))) != row_count:
        raise header.error(f"the image has {count:,} tiles, but its table has {row_count:,} rows")
    heap_start = header.integer("THEAP", row_nbytes * row_count, least=row_nbytes * row_count, most=entry.nbytes)
    columns = _columns(header, row_nbytes)

    settings = {}
    for number in range(1, 1000):
        if not (name := header.text(f"ZNAME{number}")):
            break
        settings[name] = f"ZVAL{number}"

    def setting(name: str, default: int, least: int) -> int:
        return header.integer(settings[name], least=least, most=2**31 - 1) if name in settings else default

    codec = entry.form["encoding"] = header.text("ZCMPTYPE").replace("RICE_ONE", "RICE_1")
    quantisation = NOT_QUANTISED
    scaled = "ZSCALE" in columns or header.get("ZSCALE") is not None
    if bitpix < 0 and (scaled or codec not in ("GZIP_1", "GZIP_2", "NOCOMPRESS")):
        quantisation = _QUANTISATIONS.get(header.text("ZQUANTIZ", "NO_DITHER"), -1) if scaled else NO_DITHER
    tiling: dict[str, Any] = {"row_nbytes": row_nbytes, "columns": columns, "quantisation": quantisation}
    if codec == "RICE_1":
        # Writers that say 8 use the four-byte code, since there is no wider one.
        tiling |= {"bytepix": min(setting("BYTEPIX", 4, 1), 4), "block": setting("BLOCKSIZE", 32, 1)}
    elif codec == "HCOMPRESS_1":
        tiling["smooth"] = bool(header.get(settings.get("SMOOTH", "SMOOTH")))
    entry.form["tiling"] = tiling

    # Only an image that is asked for is refused for these.
    if codec not in CODECS:
        entry.form["unsupported"] = f"ZCMPTYPE is {codec!r}"
    elif quantisation < 0:
        entry.form["unsupported"] = f"ZQUANTIZ is {header.text('ZQUANTIZ')!r}"
    elif bitpix > 0 and "ZSCALE" in columns:
        entry.form["unsupported"] = "integers are scaled tile by tile"
    elif tiling.get("bytepix") == 3:
        entry.form["unsupported"] = "BYTEPIX is 3"

    null = header.get("ZBLANK", header.get("BLANK"))
    null = null if type(null) is int and abs(null) < NO_NULL else NO_NULL
    seed = header.integer("ZDITHER0", 1, least=-(2**31)) if quantisation >= DITHER_1 else 0  # 1, as in cfitsio
    details = np.array([(heap_start, seed, header.real("ZSCALE", 1.0), header.real("ZZERO", 0.0), null)], DETAILS)
    entry.details = [*details.view("<i8").tolist(), *tile]
    return header.get("BLANK", header.get("ZBLANK", -(2 ** (abs(bitpix) - 1)) if "ZBLANK" in columns else None))


def _columns(header: Header, row_nbytes: int) -> dict[str, tuple[int, str, str]]:
    """The columns that matter, each with its offset in a row, "P" or "Q" if it points into the heap, and its type."""
    columns, offset = {}, 0
    for number in range(1, header.integer("TFIELDS", most=999) + 1):
        name, (repeat, pointer, code) = header.text(f"TTYPE{number}"), column_form(header, number)
        if name in DATA_COLUMNS or name in _NUMBER_COLUMNS:
            has_its_type = code in _NUMBER_COLUMNS.get(name, "BIJKED")
            if repeat != 1 or bool(pointer) != (name in DATA_COLUMNS) or not has_its_type:
                raise header.error(f"the column {name} cannot have the form {header.text(f'TFORM{number}')!r}")
            columns[name] = (offset, pointer, code)
        offset += cell_bytes(repeat, pointer or code)
    if offset > row_nbytes:
        raise header.error(f"the table's columns take {offset:,} bytes, but NAXIS1 is {row_nbytes:,}")
    if not columns.keys() & DATA_COLUMNS:
        raise header.error("the compressed image has no COMPRESSED_DATA column")
    return columns
