"""What a PNG's chunks say."""

import struct
import zlib

from indexers.images.errors import BadPicture
from indexers.images.jpeg import Data

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


def read_header(data: Data) -> tuple[int, int, int, int]:
    """Height, width, bits in a value, and stored channels."""
    if len(data) < 33:
        raise BadPicture("the PNG is truncated: it ends inside its header")
    chunk, width, height, depth, colour, checksum = struct.unpack_from(">4sIIBB3xI", data, 12)
    if chunk != b"IHDR" or colour not in _CHANNELS or zlib.crc32(data[12:29]) != checksum:
        raise BadPicture("the PNG's header is damaged")
    return height, width, depth, _CHANNELS[colour]


def check_pixel_chunks(data: Data) -> None:
    """Pillow does not look at their checksums, and would decode a flipped bit to wrong pixels."""
    at, in_pixels = 8, False
    while at + 8 <= len(data):
        length, chunk = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if in_pixels and chunk != b"IDAT":
            return
        if end + 4 > len(data):
            break
        in_pixels = chunk == b"IDAT"
        if in_pixels and zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise BadPicture(f"the PNG is damaged: the chunk at byte {at:,} fails its checksum")
        at = end + 4
    raise BadPicture(f"the PNG is truncated: it ends early, after {len(data):,} bytes")
