"""What the index keeps of a FITS file, and which of its HDUs a value of `hdu=` chooses."""

import math
from collections.abc import Sequence
from typing import Any

from indexers.base.errors import DataError, Unavailable
from indexers.base.limits import PIXELS
from indexers.codecs.cards import COPY_AGAIN, Header
from indexers.contract import Scan
from indexers.formats.arrays.series import Form, StoredArray, scan_of
from indexers.formats.fits.hdus import Hdu, hdus_of
from indexers.formats.fits.tiling import describe_tiling
from indexers.storage.files import File

_STORED = {8: "u1", 16: "i2", 32: "i4", 64: "i8", -32: "f4", -64: "f8"}
_MOST_AXES = 32

Choice = int | str | None


def scan_file(file: File, salvage: bool) -> Scan:
    """The images of a file, and the name and kind of each of its HDUs."""
    if not (start := file.read(0, 16)).startswith(b"SIMPLE"):
        cause = f"not a FITS file: it starts with {start!r}, and not with a SIMPLE card"
        raise DataError(cause, path=file.path, advice=COPY_AGAIN)
    hdus: list[dict[str, Any]] = []
    images, damage = [], []
    try:
        for number, hdu in enumerate(hdus_of(file)):
            if hdu.kind in ("image", "compressed image"):
                images.append(_image(hdu, number))
            name = _name(hdu.header) or ("" if number else "PRIMARY")
            hdus.append({"name": name, "version": hdu.header.get("EXTVER"), "kind": hdu.kind})
    except DataError as error:
        if isinstance(error, Unavailable) or not (salvage and images):
            raise
        damage.append(error)
    if not images and table_number({"hdus": hdus}, None) is None:
        cause = f"the file holds no image and no table ({list_hdus(hdus)})"
        raise DataError(cause, path=file.path, advice="Leave the file out.")
    return scan_of(images, damage, hdus=hdus)


def _image(hdu: Hdu, number: int) -> StoredArray:
    header, compressed = hdu.header, hdu.kind == "compressed image"
    bitpix = header.bitpix("ZBITPIX" if compressed else "BITPIX")
    shape = header.shape("ZNAXIS" if compressed else "NAXIS")
    if compressed:
        PIXELS.check(math.prod(shape), path=header.path, place=header.place)
    if len(shape) > _MOST_AXES:
        raise header.error(f"the image has {len(shape)} axes, and at most {_MOST_AXES} can be read")
    form = {"hdu": number, "place": header.place, "fortran": False, "encoding": None}
    form["stored"] = ("=" if compressed else ">") + _STORED[bitpix]
    entry = StoredArray(form, shape, hdu.data_offset, hdu.nbytes, hdu.offset, len(header.cards), hdu.checksum)
    blank = describe_tiling(header, entry, bitpix) if compressed else header.get("BLANK")
    _describe_scaling(header, entry, bitpix, blank if type(blank) is int and bitpix > 0 else None)
    return entry


def _name(header: Header) -> str:
    """An HDU's name. Compressing an image may add a second EXTNAME, which says only that."""
    names = [str(name).strip().upper() for name in header.values("EXTNAME") if name is not None]
    return min(names, key=lambda name: name == "COMPRESSED_IMAGE", default="")


def _describe_scaling(header: Header, entry: StoredArray, bitpix: int, blank: int | None) -> None:
    """Note in an entry how its values convert: not at all, by a change of sign, or linearly to floats."""
    entry.scale, entry.zero = header.real("BSCALE", 1.0), header.real("BZERO", 0.0)
    least = 0 if bitpix == 8 else -(2 ** (abs(bitpix) - 1))
    entry.form["has_blank"] = blank is not None and least <= blank < least + 2**bitpix
    entry.blank = blank if blank is not None and entry.form["has_blank"] else 0
    if blank is None and entry.scale == 1 and entry.zero == 0:
        entry.form["scaling"] = "none"
    elif blank is None and entry.scale == 1 and bitpix > 0 and entry.zero == (-128 if bitpix == 8 else -least):
        entry.form["scaling"] = "sign"
    else:
        entry.form["scaling"] = "linear"


def list_hdus(hdus: list[dict[str, Any]]) -> str:
    """The number, name and kind of a file's first HDUs, for a message."""
    names = [f" {hdu['name']}" if hdu["name"] else "" for hdu in hdus[:20]]
    more = [f"{len(hdus) - 20} more"] if len(hdus) > 20 else []
    return ", ".join([f"HDU {number}{name}: {hdus[number]['kind']}" for number, name in enumerate(names)] + more)


def is_name(name: str) -> bool:
    """Whether an EXTNAME can serve to choose its HDU by name."""
    return name not in ("", "COMPRESSED_IMAGE") and not name.removeprefix("-").isdecimal()


def image_form(layout: dict[str, Any], choice: Choice) -> Form | None:
    """The form of the image that is chosen, or of the first if none is. None if the file has no such image."""
    chosen = _chosen(layout["hdus"], choice)
    return next((form for form in layout["arrays"] if form["hdu"] in chosen), None)


def table_number(layout: dict[str, Any], choice: Choice) -> int | None:
    """The HDU of the table that is chosen, or else of the first."""
    return next((at for at in _chosen(layout["hdus"], choice) if layout["hdus"][at]["kind"] == "table"), None)


def chooses_table(layouts: Sequence[dict[str, Any]], choice: Choice) -> bool:
    """Whether a choice finds a table in some file, and an image in none."""
    has_table = any(table_number(layout, choice) is not None for layout in layouts)
    return has_table and not any(image_form(layout, choice) for layout in layouts)


def _chosen(hdus: list[dict[str, Any]], choice: Choice) -> list[int]:
    """The HDUs that a number, a "NAME" or a "NAME,VERSION" stands for. None stands for all."""
    text = str(choice).strip().upper()
    if text.removeprefix("-").isdecimal():
        number = int(text) + (len(hdus) if text.startswith("-") else 0)
        return [number] if 0 <= number < len(hdus) else []
    return [
        at
        for at, hdu in enumerate(hdus)
        if choice is None
        or text in (hdu["name"], f"{hdu['name']},{hdu['version'] or 1}")
        or (text, at) == ("PRIMARY", 0)
    ]
