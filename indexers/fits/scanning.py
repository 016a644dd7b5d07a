"""Finding the images of a FITS file."""

import math
from typing import Any

from indexers.access.files import File
from indexers.arrays.entries import NO_CHECKSUM, Entry, scan_of
from indexers.errors import DataError
from indexers.fits.header import COPY_AGAIN, Header, padded
from indexers.fits.tiling import describe_tiling
from indexers.limits import PIXELS
from indexers.table import Scan

_STORED = {8: "u1", 16: "i2", 32: "i4", 64: "i8", -32: "f4", -64: "f8"}
_MOST_AXES = 32


def scan(file: File, salvage: bool) -> Scan:
    if not (start := file.read(0, 16)).startswith(b"SIMPLE"):
        cause = f"not a FITS file: it starts with {start!r}, and not with a SIMPLE card"
        raise DataError(cause, path=file.path, advice=COPY_AGAIN)
    hdus: list[dict[str, Any]] = []
    images: list[Entry] = []
    damage, offset = [], 0
    try:
        # Whatever follows the last HDU is allowed, unless it starts like another.
        while not hdus or ((start := file.read(offset, 8)) and b"XTENSION".startswith(start)):
            offset = _scan_hdu(file, offset, hdus, images)
    except DataError as error:
        if not (salvage and images):
            raise
        damage.append(error)
    if not images:
        advice = "Only images are read: leave the file out, or save its columns as npy."
        raise DataError(f"the file holds no image ({list_hdus(hdus)})", path=file.path, advice=advice)
    return scan_of(images, damage, hdus=hdus)


def list_hdus(hdus: list[dict[str, Any]]) -> str:
    names = [f" {hdu['name']}" if hdu["name"] else "" for hdu in hdus[:20]]
    more = [f"{len(hdus) - 20} more"] if len(hdus) > 20 else []
    return ", ".join([f"HDU {number}{name}: {hdus[number]['kind']}" for number, name in enumerate(names)] + more)


def _scan_hdu(file: File, offset: int, hdus: list[dict[str, Any]], images: list[Entry]) -> int:
    """Add to the two lists, and give the next HDU's offset."""
    header = Header.read(file, offset, f"HDU {len(hdus)}")
    data_offset = offset + padded(len(header.cards) + 1)
    bitpix, shape = header.bitpix("BITPIX"), header.shape("NAXIS")
    kind = _kind(header, shape) if hdus else _primary_kind(header, shape)
    count = math.prod(shape[:-1] if kind == "random groups" else shape) if shape else 0
    if shape and kind not in ("image", "empty"):
        count = header.integer("GCOUNT", 1) * (header.integer("PCOUNT", 0) + count)
    nbytes = count * abs(bitpix) // 8
    if nbytes and data_offset + nbytes > file.size:
        expected = f"{data_offset + nbytes:,}" if nbytes < 2**64 else "far more"
        raise header.error(f"cut short: expected {expected} bytes, found {file.size:,}")

    compressed = kind == "compressed image"
    if compressed or kind == "image":
        if compressed:
            bitpix, shape = header.bitpix("ZBITPIX"), header.shape("ZNAXIS")
            PIXELS.check(math.prod(shape), path=file.path, place=header.place)
        form = {"hdu": len(hdus), "place": header.place, "fortran": False, "encoding": None}
        form["stored"] = ("=" if compressed else ">") + _STORED[bitpix]
        entry = Entry(form, shape, data_offset, nbytes, offset, len(header.cards), _datasum(header))
        if len(shape) > _MOST_AXES:
            raise header.error(f"the image has {len(shape)} axes, and at most {_MOST_AXES} can be read")
        blank = describe_tiling(header, entry, bitpix) if compressed else header.get("BLANK")
        _describe_scaling(header, entry, bitpix, blank if type(blank) is int and bitpix > 0 else None)
        images.append(entry)
    hdus.append({"name": _name(header) or ("" if hdus else "PRIMARY"), "version": header.get("EXTVER"), "kind": kind})
    return data_offset + padded(nbytes)


def _primary_kind(header: Header, shape: list[int]) -> str:
    if shape and shape[-1] == 0 and header.get("GROUPS") is True:
        return "random groups"
    return "image" if shape and all(shape) else "empty"


def _kind(header: Header, shape: list[int]) -> str:
    extension = header.text("XTENSION")
    if extension == "IMAGE":
        return "image" if shape and all(shape) else "empty"
    if extension in ("BINTABLE", "A3DTABLE") and header.get("ZIMAGE") is True:
        return "compressed image" if all(header.shape("ZNAXIS") or [0]) else "empty"
    return "table" if extension.endswith("TABLE") else f"{extension} extension"


def _name(header: Header) -> str:
    """Compressing an image may add a second EXTNAME, which says only that."""
    names = [str(name).strip().upper() for name in header.values("EXTNAME") if name is not None]
    return min(names, key=lambda name: name == "COMPRESSED_IMAGE", default="")


def _datasum(header: Header) -> int:
    text = header.text("DATASUM")
    return int(text) if text.isascii() and text.isdigit() and int(text) < 2**32 else NO_CHECKSUM


def _describe_scaling(header: Header, entry: Entry, bitpix: int, blank: int | None) -> None:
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
