"""What is unusual about an encoded picture. All of it reads, but other tools may treat it otherwise."""

import os

from indexers.images import jpeg
from indexers.images.extras import extras_in
from indexers.images.orientation import read_jpeg_orientation
from indexers.images.readers import PictureFile

_JPEG_COLOURS = {1: "grey", 4: "CMYK"}  # by count of components
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_PNG_COLOURS = {0: "grey", 3: "palette", 4: "grey with alpha", 6: "alpha"}
_PNG_COLOUR_AT = 25
_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "gif": "GIF", "bmp": "BMP", "webp": "WEBP", "avif": "AVIF"}
_FORMATS |= {"tif": "TIFF", "tiff": "TIFF"}


def picture_traits(file: PictureFile, path: str | None, is_mask: bool) -> tuple[str, list[str]]:
    """A sound picture's format and its oddities. `path` is that of its own file, if it has one."""
    odd: list[str | None] = []
    if file.format == "JPEG":
        data = file.read(0, file.size)
        _, frame, *_, components = jpeg.read_frame(data)
        colour, orientation = _JPEG_COLOURS.get(components), read_jpeg_orientation(data)
        odd += ["progressive" if frame in _PROGRESSIVE_FRAMES else None, "lossy mask" if is_mask else None]
    else:
        extras = extras_in(file, is_mask)
        colour, orientation = _colour_of(file, extras.alpha), extras.orientation
        odd.append("further frames" if extras.frames else None)
    odd += [None if is_mask else colour, "EXIF-rotated" if orientation != 1 else None]
    suffix = os.path.splitext(path or "")[1]
    if _FORMATS.get(suffix[1:].lower(), file.format) != file.format:
        odd.append(f"{file.format} named {suffix}")
    return file.format, [trait for trait in odd if trait]


def _colour_of(file: PictureFile, has_alpha: bool) -> str | None:
    if file.format == "PNG":
        return _PNG_COLOURS.get(file.read(_PNG_COLOUR_AT, 1)[0])
    return "grey or palette" if file.open().channels == 1 else "alpha" if has_alpha else None
