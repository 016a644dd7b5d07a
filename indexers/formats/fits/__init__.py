"""FITS images, plain or tile-compressed, and FITS tables, with the values and dtypes that astropy gives."""

from typing import Any

import numpy as np

from indexers.codecs.cards import Cards
from indexers.codecs.records import DITHER_1, DITHER_2
from indexers.contract import Catalog, Options, Pixels, Scan, Table
from indexers.formats.arrays.series import FORM
from indexers.formats.base import SIZE, Format, conforms, maybe
from indexers.formats.fits.hdus import NUMBER_TYPES, POINTER_TYPES, cell_bytes
from indexers.formats.fits.rows import FitsRows
from indexers.formats.fits.scanning import chooses_table, scan_file
from indexers.formats.fits.table import FitsTable
from indexers.formats.fits.tiling import CODECS, DATA_COLUMNS
from indexers.formats.fits.writing import FitsWriter, other_hdus, source_headers
from indexers.formats.writers import Writer
from indexers.storage.files import File


def _is_layout(layout: dict[str, Any]) -> bool:
    image = FORM | {"hdu": range(len(layout["hdus"])), "has_blank": bool, "scaling": {"none", "sign", "linear"}}
    image |= {"ndim": range(1, 33), "fortran": {False}, "encoding": maybe(str)}
    pattern = {"hdus": [{"name": str, "kind": str, "version": lambda _: True}], "arrays": [image]}
    return conforms(layout, pattern) and all(map(_is_image, layout["arrays"]))


def _is_image(form: dict[str, Any]) -> bool:
    codes, codec = {np.dtype(code).str[1:] for code in NUMBER_TYPES.values()}, form["encoding"]
    if not conforms(form["stored"], {(">" if codec is None else "=") + code for code in codes}):
        return False
    if codec is None or "unsupported" in form:
        return True
    tiling: dict[str, Any] = {"row_nbytes": SIZE, "columns": dict}
    tiling |= {"quantisation": range(DITHER_2 + 1 if "f" in form["stored"] else 1)}
    tiling |= {"bytepix": {1, 2, 4}, "block": SIZE[1:]} if codec == "RICE_1" else {}
    tiling |= {"smooth": bool} if codec == "HCOMPRESS_1" else {}
    if codec not in CODECS or not conforms(form["tiling"], tiling):
        return False
    for name, (offset, pointer, code) in form["tiling"]["columns"].items():
        width = cell_bytes(1, pointer if name in DATA_COLUMNS else code)
        is_known = code in NUMBER_TYPES and (name not in DATA_COLUMNS or pointer in POINTER_TYPES)
        if not is_known or not conforms(offset, range(form["tiling"]["row_nbytes"] - width + 1)):
            return False
    return True


class FitsFormat(Format):
    """A sample is a file's image, a plane of it with the option "rows", or a row of its table.

    Arrays have NumPy's order of axes, with rows in the file's order. Values are BZERO + BSCALE * stored. Integers with
    BLANK or other scaling give float32 for BITPIX 8 and 16 and float64 for the others, with NaN for blanks, unless the
    scaling only changes the sign of the type.

    These cases differ from astropy, and all but the first follow cfitsio:

    - int8 with BLANK gives float32 instead of an error.
    - Lossy HCOMPRESS values are clipped to the range of their type instead of wrapping around.
    - ZSCALE and ZZERO also count as keywords of the header.
    - uint16 under PLIO gives the values that were written, and not 32,768 more.
    - A dithered image without ZDITHER0 has the offset 1.

    DATASUM is compared when an image is read whole, and by exports and `index --verify`. CHECKSUM is not.
    """

    name = "fits"
    suffixes = (".fits", ".fit", ".fts", ".fz")
    options = ("hdu", "rows")
    pattern = staticmethod(_is_layout)
    has_headers = has_seek_subjects = needs_decoding = True
    export_layouts = ("files",)
    compressions = ("rice",)

    def matches(self, head: bytes) -> bool:
        return head.startswith(b"SIMPLE  =")

    def scan(self, file: File, salvage: bool) -> Scan:
        return scan_file(file, salvage)

    def table(self, catalog: Catalog, options: Options) -> Table:
        hdu = options.given.get("hdu")
        choices = hdu if isinstance(hdu, tuple) else (hdu,)
        if len(choices) == 1 and chooses_table(catalog.layouts, choices[0]):
            return FitsRows(catalog, choices[0], options)
        return FitsTable(catalog, options)

    def is_outdated(self, layout: dict[str, Any], file_name: str) -> bool:
        """Whether it has a dithered image, for which version 1 took a missing ZDITHER0 for 0."""
        return any(form.get("tiling", {}).get("quantisation", 0) >= DITHER_1 for form in layout["arrays"])

    def headers(self, pixels: Pixels) -> list[Cards] | None:
        return source_headers(pixels)

    def other_hdus(self, pixels: Pixels) -> list[bytes] | None:
        return other_hdus(pixels)

    def writer(self, layout: str) -> Writer:
        return FitsWriter()


FORMAT = FitsFormat()
