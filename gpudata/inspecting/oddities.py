"""What is unusual about an encoded picture. All of it reads, but other tools may treat it otherwise."""

import os

from indexers.images import jpeg
from indexers.images.headers import read_header

_JPEG_COLOURS = {1: "grey", 4: "CMYK"}  # by count of components
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_PNG_COLOURS = {0: "grey", 3: "palette", 4: "grey with alpha", 6: "alpha"}
_PNG_COLOUR_AT = 25
_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "gif": "GIF", "bmp": "BMP", "webp": "WEBP", "avif": "AVIF"}
_FORMATS |= {"tif": "TIFF", "tiff": "TIFF"}


def picture_traits(data: bytes, path: str | None, is_mask: bool) -> tuple[str, list[str]]:
    """A sound picture's format and its oddities. `path` is that of its own file, if it has one."""
    header = read_header(data, mask=True)
    odd: list[str | None] = []
    if header.format == "JPEG":
        _, frame, *_, components = jpeg.read_frame(data)
        colour = _JPEG_COLOURS.get(components)
        odd += ["progressive" if frame in _PROGRESSIVE_FRAMES else None, "lossy mask" if is_mask else None]
    elif header.format == "PNG":
        colour = _PNG_COLOURS.get(data[_PNG_COLOUR_AT])
    else:
        colour = "grey or palette" if header.channels == 1 else None
    odd += [None if is_mask else colour, "EXIF-rotated" if _is_turned(data, header.format) else None]
    suffix = os.path.splitext(path or "")[1]
    if _FORMATS.get(suffix[1:].lower(), header.format) != header.format:
        odd.append(f"{header.format} named {suffix}")
    return header.format, [trait for trait in odd if trait]


def _is_turned(data: bytes, name: str) -> bool:
    if name == "JPEG":
        return 1 < jpeg.read_orientation(data) <= 8
    if name == "PNG" and b"eXIf" not in data:  # far quicker than opening it
        return False
    from indexers.images import pillow

    return 1 < pillow.read_orientation(data, name) <= 8
