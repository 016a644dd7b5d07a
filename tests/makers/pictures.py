"""Encoded pictures of many kinds."""

import functools
import struct
import zlib

import numpy as np
import simplejpeg
from PIL import Image

from tests.makers.decoding import encode, noise

ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def chunk(kind, content=b""):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def filtered(values, bits):
    """Rows under each filter in turn, as the specification defines them."""
    shifts = np.arange(bits)[::-1]
    rows = np.packbits((values.reshape(len(values), -1, 1) >> shifts & 1).reshape(len(values), -1), axis=1).astype(int)
    step = max(values.shape[2] * bits // 8, 1)
    padded = np.pad(rows, ((1, 0), (step, 0)))
    near = np.stack([padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]])
    left, above, corner = near
    paeth = np.choose(abs(left + above - corner - near).argmin(axis=0), near)
    guesses = [0 * left, left, above, (left + above) // 2, paeth]
    return b"".join(
        bytes([(4 - row) % 5, *(rows[row] - guesses[(4 - row) % 5][row]) % 256]) for row in range(len(rows))
    )


def png_of(values, kind, bits, interlaced=False, height=None, before=b"", after=b""):
    passes = [values[y::down, x::across] for y, x, down, across in ADAM7] if interlaced else [values]
    pixels = zlib.compress(b"".join(filtered(one, bits) for one in passes if one.size))
    header = struct.pack(">IIBB2xB", values.shape[1], height or len(values), bits, kind, interlaced)
    palette = chunk(b"PLTE", noise(3 * 2**bits).tobytes()) if kind == 3 else b""
    chunks = b"".join(chunk(b"IDAT", pixels[at : at + 99]) for at in range(0, len(pixels), 99))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + palette + before + chunks + after + chunk(b"IEND")


THUMBNAIL = b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + encode(noise(8, 8, 3), "JPEG")
SAVED_AS = {
    "4:2:0": {},
    "optimised": {"optimize": True, "subsampling": 1},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 3},
    "thumbnail": {"exif": THUMBNAIL},
    "rgb": {"keep_rgb": True},
}
KINDS = [*SAVED_AS, "444", "440", "411", "Gray", "CMYK", "MPO", "trailer", "stray bytes"]


@functools.cache
def jpeg_of(kind, height=64, width=48):
    pixels = noise(height, width, 3)
    if kind in SAVED_AS:
        return encode(pixels, "JPEG", **SAVED_AS[kind])
    if kind == "CMYK":
        return encode(Image.fromarray(pixels).convert("CMYK"), "JPEG")
    if kind == "MPO":
        return encode(pixels, "MPO", save_all=True, append_images=[Image.new("RGB", (5, 5))])
    if kind == "trailer":
        return encode(pixels, "JPEG") + b"what a phone appends"
    if kind == "stray bytes":
        return encode(pixels, "JPEG").replace(b"\xff\xc0", b"\0\0\0\xff\xff\xc0", 1)[:-2] + b"abc\xff\xd9"
    return simplejpeg.encode_jpeg(pixels, colorsubsampling=kind)
