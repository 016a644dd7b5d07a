"""The frame around a record, and how to know one without compiled code.

A record is a u64 length, the masked CRC32C of those 8 bytes, the payload and its masked CRC32C, all little-endian.
"""

from crc32c import crc32c

HEADER_SIZE, FOOTER_SIZE = 12, 4
FRAME_SIZE = HEADER_SIZE + FOOTER_SIZE


def masked_crc(data: bytes | memoryview) -> bytes:
    """The checksum that follows `data` in a record."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def length_in(header: bytes) -> int:
    return int.from_bytes(header[:8], "little")


def is_header(head: bytes) -> bool:
    return head[8:HEADER_SIZE] == masked_crc(head[:8])


def true_length(head: bytes) -> int | None:
    """The length in a header of which at most one bit has flipped."""
    if len(head) < HEADER_SIZE:
        return None
    bits = int.from_bytes(head[:HEADER_SIZE], "little")
    headers = ((bits ^ 1 << bit >> 1).to_bytes(HEADER_SIZE, "little") for bit in range(8 * HEADER_SIZE + 1))
    return next((length_in(header) for header in headers if is_header(header)), None)


def is_tfrecord(head: bytes) -> bool:
    """Whether a file starts with a record, a flipped bit aside. Ask this first: a length can look like any magic."""
    # No record is a terabyte long, which rules out other formats at once.
    return (length_in(head) >> 40).bit_count() <= 1 and true_length(head) is not None
