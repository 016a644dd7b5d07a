"""From the bytes of a picture's rows to values, and from values to the colours that they stand for."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture

PIECE_BYTES = 2**20
_LOOKED_UP_AT_ONCE = 2**18  # NumPy widens each index to eight bytes
_FEW_CHANNELS = 4


class Inflater:
    """A reader of a zlib stream that comes in `pieces`, in bounded memory. `name` is the picture's format."""

    def __init__(self, pieces: Iterator[bytes], name: str) -> None:
        self._pieces, self._name, self._stream = pieces, name, zlib.decompressobj()

    def read(self, nbytes: int) -> bytes:
        data = self._up_to(nbytes)
        if len(data) < nbytes:
            raise BadPicture(f"the {self._name} is damaged: its pixels end before its last row")
        return data

    def skip(self, nbytes: int) -> None:
        for at in range(0, nbytes, PIECE_BYTES):
            self.read(min(PIECE_BYTES, nbytes - at))

    def finish(self) -> None:
        """Read on to the stream's checksum, and through the rest of the pieces, which may have their own."""
        self._up_to(PIECE_BYTES)
        for _ in self._pieces:
            pass

    def _up_to(self, nbytes: int) -> bytes:
        parts = []
        while nbytes and not self._stream.eof:
            compressed = self._stream.unconsumed_tail or next(self._pieces, None)
            try:
                part = self._stream.decompress(compressed or b"", nbytes)
            except zlib.error as error:
                raise BadPicture(f"the {self._name} is damaged: its pixels do not inflate ({error})") from error
            if compressed is None and not part:
                break
            parts.append(part)
            nbytes -= len(part)
        return b"".join(parts)


def unpacked(rows: Bytes, count: int, bits: int, dtype: np.dtype[Any]) -> Array:
    """The first `count` values of each row of bytes. Values that fill no whole bytes are stored high bit first."""
    if bits == 8 * dtype.itemsize:
        return rows[:, : count * dtype.itemsize].view(dtype)
    if bits == 1:
        return np.unpackbits(rows, axis=1, count=count)
    starts = np.arange(count) * bits
    words = np.zeros((len(rows), count), np.uint32 if 8 % bits else np.uint8)
    span = 3 if 8 % bits else 1  # of the bytes that a value may touch
    for place in range(span):
        words <<= 8
        words |= rows.take(starts // 8 + place, axis=1, mode="clip")
    words >>= (8 * span - bits - starts % 8).astype(words.dtype)
    return np.asarray(words & (2**bits - 1), dtype.newbyteorder("="))


def stretched(values: Array, white: int) -> Array:
    """Values from 0 to `white`, as values from 0 to 255."""
    if white == 255:
        return values
    return _looked_up(values, np.rint(np.arange(256) / white * 255).clip(max=255).astype(np.uint8))


def as_rgb(values: Array) -> Array:
    """A view of (H, W, channels) grey or RGB, with or without alpha, as RGB."""
    return values[..., :3] if values.shape[2] >= 3 else np.broadcast_to(values[..., :1], (*values.shape[:2], 3))


def through_palette(indices: Array, palette: Array) -> Array:
    """The colours of (H, W) indices. Those that the palette lacks are black."""
    table = np.zeros((256, palette.shape[1]), np.uint8)
    table[: len(palette)] = palette[:256]
    return _looked_up(indices, table)


def _looked_up(indices: Array, table: Array) -> Array:
    out = np.empty((*indices.shape, *table.shape[1:]), table.dtype)
    step = max(_LOOKED_UP_AT_ONCE // indices[0].size, 1)
    for top in range(0, len(indices), step):
        table.take(indices[top : top + step], axis=0, out=out[top : top + step], mode="clip")
    return out


def copy_pixels(pixels: Array, out: Array) -> None:
    """`out[...] = pixels`, several times faster where a few channels do not lie side by side in both."""
    channels = pixels.shape[2]
    packed = (channels * pixels.itemsize, pixels.itemsize)
    if channels > _FEW_CHANNELS or pixels.strides[1:] == out.strides[1:] == packed:
        out[...] = pixels
        return
    for channel in range(channels):
        out[..., channel] = pixels[..., channel]


def dense(pixels: Array) -> Array:
    """(H, W, channels) pixels in C order and native byte order."""
    if pixels.flags.c_contiguous and pixels.flags.aligned and pixels.dtype.isnative:
        return pixels
    out = np.empty(pixels.shape, pixels.dtype.newbyteorder("="))
    copy_pixels(pixels, out)
    return out
