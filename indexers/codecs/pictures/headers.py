"""What pictures' headers say: size, kind of pixels, EXIF orientation, and what is not delivered."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import BadPicture, despite_damage
from indexers.codecs.jpeg import markers
from indexers.codecs.jpeg.markers import Data
from indexers.codecs.pictures.readers import FORMATS, Extras, InMemory, PictureFile, PictureReader, picture_format
from indexers.contract import Blobs, Feature, Table

# Under an EXIF orientation a stored picture is flipped, and from 5 on its height and width are then swapped.
FIRST_SWAPPED = 5
FLIPS_ROWS, FLIPS_COLUMNS = (3, 4, 6, 7), (2, 3, 7, 8)

# The columns of a table of facts. The first seven are a header's, with FORMAT as a place in FORMATS and DTYPE as
# NumPy's character. A picture is turned by its EXIF ORIENTATION, and decoded FACTOR times smaller.
FORMAT, HEIGHT, WIDTH, DTYPE, CHANNELS, CUT_AT, BY_TURBO, ORIENTATION, FACTOR = range(9)
JPEG, UINT8 = FORMATS.index("JPEG"), ord("B")


class PictureHeader(NamedTuple):
    """The size and the kind of pixels that decoding will give.

    cut_at: the offset of the height in a sequential JPEG's header, by which decoding can be cut short. Else 0.
    by_turbo: whether it is a grey or three-colour JPEG, which libjpeg-turbo converts as Pillow does.
    """

    format: str
    height: int
    width: int
    dtype: str
    channels: int
    cut_at: int
    by_turbo: bool


def read_header(data: Data, mask: bool = False) -> PictureHeader:
    """A picture's header. An ordinary one has three channels, or as a `mask` one if it is grey or has a palette."""
    if picture_format(data) != "JPEG":
        return header_of(InMemory(data).open(), mask)
    at, marker, precision, height, width, channels = markers.read_frame(data)
    if precision != 8:
        raise BadPicture(f"this is a {precision}-bit JPEG, and only 8-bit ones are supported")
    if not height or not width:
        raise BadPicture(f"the JPEG header gives a size of {width}x{height}")
    cut_at = at + markers.HEIGHT_AT if marker in markers.SEQUENTIAL else 0
    return PictureHeader("JPEG", height, width, "uint8", 1 if mask and channels < 3 else 3, cut_at, channels in (1, 3))


def header_of(reader: PictureReader, mask: bool = False) -> PictureHeader:
    channels = 3 if reader.is_ordinary and not mask else reader.channels
    return PictureHeader(reader.file.format, reader.height, reader.width, reader.dtype.name, channels, 0, False)


def read_jpeg_orientation(data: bytes | memoryview) -> int:
    orientation = markers.read_orientation(data)
    return orientation if orientation in range(1, 9) else 1


def turn(pixels: Array, orientation: int) -> Array:
    """A view of (H, W, ...) pixels as an EXIF orientation shows them."""
    pixels = pixels[:: -1 if orientation in FLIPS_ROWS else 1, :: -1 if orientation in FLIPS_COLUMNS else 1]
    return pixels.swapaxes(0, 1) if orientation >= FIRST_SWAPPED else pixels


def as_stored(region: Sequence[int], orientation: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Where a region of the turned picture lies in the stored one, which has this size."""
    top, left, rows, columns = [region[k] for k in (1, 0, 3, 2)] if orientation >= FIRST_SWAPPED else region
    if orientation in FLIPS_ROWS:
        top = height - top - rows
    if orientation in FLIPS_COLUMNS:
        left = width - left - columns
    return top, left, rows, columns


def header_in(row: Array) -> PictureHeader:
    """The header in a row of a table of facts."""
    name, height, width, dtype, channels, cut_at, by_turbo = row[:ORIENTATION].tolist()
    return PictureHeader(FORMATS[name], height, width, np.dtype(chr(dtype)).name, channels, cut_at, bool(by_turbo))


def describe_picture(data: bytes) -> Feature | None:
    """The feature that holds such pictures, of any size. None for anything that is not surely a picture."""
    try:
        header = read_header(data)
    except BadPicture:
        return None
    return Feature("picture", np.dtype(header.dtype), (None, None, header.channels))


def as_decoded_now(table: Table, name: str, declared: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an export's field, with the dtype and channels that its first picture gives.

    Version 0.1 copied a picture such as a TIFF as it was, but noted the dtype and channels of Pillow's display.
    """
    if not declared["encoded"] or not len(table):
        return declared
    with despite_damage(), suppress(BadPicture):  # it is raised again when that sample is read
        blobs = table.read(np.zeros(1, np.int64), [name], Arena())[0][name]
        if isinstance(blobs, Blobs):
            file, mask = blobs.unread.get(0), declared["kind"] == "mask"
            header = header_of(file.open(), mask) if file else read_header(blobs.tolist()[0] or b"", mask)
            is_flat = declared["axes"] == "HW" and header.channels == 1
            shape = declared["shape"][:2] if is_flat else (*declared["shape"][:2], header.channels)
            return declared | {"dtype": np.dtype(header.dtype), "shape": shape, "axes": "HW" if is_flat else "HWC"}
    return declared


def extras_of(data: bytes, mask: bool) -> Extras:
    """What a picture holds beyond its delivered pixels, by its headers. Damage is left for decoding to report."""
    if picture_format(data) == "JPEG":
        with suppress(BadPicture):
            at, *_, components = markers.read_frame(data)
            if components in (1, 3) and data.find(b"ICC_PROFILE\0", 0, at) < 0 and data.find(b"MPF\0", 0, at) < 0:
                return Extras(orientation=read_jpeg_orientation(data))
    return extras_in(InMemory(data), mask)


def extras_in(file: PictureFile, mask: bool) -> Extras:
    try:
        return file.open().extras(mask)
    except BadPicture:
        return Extras()


def decode_alpha(data: bytes) -> Array:
    """The transparency that decoding drops, as (H, W) uint8. It lies as the pixels do without `exif=True`."""
    return np.ascontiguousarray(InMemory(data).open().alpha())
