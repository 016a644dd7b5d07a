"""Which picture format some bytes begin like."""

import re

# By Pillow's names. Its other formats have no signature to trust, hold no pixels, or run another program.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
    "PPM": rb"P[1-6fF]\s+(?:#|\d+\s)",
    "QOI": rb"qoif",
    "DDS": rb"DDS \x7c\0\0\0",
    "PSD": rb"8BPS\0\x01",
    "ICO": rb"\0\0\x01\0[^\0]\0...\0[\0\x01]\0",
    "PCX": rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]\0[\x01-\x03]",
    "SUN": rb"\x59\xa6\x6a\x95",
}
FORMATS = tuple(_SIGNATURES)
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), rule) for name, rule in _SIGNATURES.items()), re.DOTALL)


def picture_format(head: bytes | memoryview) -> str | None:
    match = _ANY.match(head)
    return match.lastgroup if match else None


def is_picture(head: bytes) -> bool:
    return picture_format(head) is not None
