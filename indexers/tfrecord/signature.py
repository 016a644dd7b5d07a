"""The frame around a record, and how to know one without compiled code.

A record is a u64 length, the masked CRC32C of those 8 bytes, the payload and its masked CRC32C, all little-endian.
"""

HEADER_SIZE, FOOTER_SIZE = 12, 4
FRAME_SIZE = HEADER_SIZE + FOOTER_SIZE
MASK_DELTA = 0xA282EAD8


def _byte_step(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


CRC_TABLE = [_byte_step(byte) for byte in range(256)]


def is_tfrecord(head: bytes) -> bool:
    """Whether a file's first bytes are a length and its checksum. Ask this first: a length can look like any magic."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return head[8:HEADER_SIZE] == (((crc >> 15 | crc << 17) + MASK_DELTA) & 0xFFFFFFFF).to_bytes(4, "little")
