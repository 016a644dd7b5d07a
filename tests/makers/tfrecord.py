"""Write TFRecord shards from the format's description alone."""

import struct
from pathlib import Path

import crc32c
import numpy as np


def varint(number):
    number %= 2**64
    out = bytearray()
    while number > 127:
        out.append(number % 128 + 128)
        number //= 128
    return bytes([*out, number])


def field(number, body):
    """A length-delimited protobuf field."""
    return varint(number * 8 + 2) + varint(len(body)) + body


def feature(value, packed=True):
    """A Feature of bytes, text, integers or floats, alone or in a list or array. None has no kind."""
    if value is None:
        return b""
    if isinstance(value, bytes | str):
        value = [value]
    if isinstance(value, list) and all(isinstance(item, bytes | str) for item in value):
        return field(1, b"".join(field(1, item.encode() if isinstance(item, str) else item) for item in value))
    numbers = np.ravel(value)
    if numbers.dtype.kind == "f":
        kind, tag, items = 2, b"\x0d", [struct.pack("<f", number) for number in numbers]
    else:
        kind, tag, items = 3, b"\x08", [varint(int(number)) for number in numbers]
    return field(kind, field(1, b"".join(items)) if packed and items else b"".join(tag + item for item in items))


def entry(name, body):
    return field(1, field(1, name.encode()) + field(2, body))


def example(features, packed=True):
    return field(1, b"".join(entry(name, feature(value, packed)) for name, value in features.items()))


def sequence_example(context, lists):
    """`lists` maps a name to the value of each step."""
    entries = (entry(name, b"".join(field(1, feature(step)) for step in steps)) for name, steps in lists.items())
    return example(context) + field(2, b"".join(entries))


def tensor(array):
    """What `tf.io.serialize_tensor` gives for an array of numbers."""
    codes = {"f4": 1, "f8": 2, "i4": 3, "u1": 4, "i2": 5, "i1": 6, "c8": 8, "i8": 9, "b1": 10, "u2": 17, "f2": 19}
    shape = b"".join(field(2, b"\x08" + varint(size) if size else b"") for size in array.shape)
    content = field(4, array.tobytes()) if array.size else b""
    return b"\x08" + varint(codes[array.dtype.str[1:]]) + field(2, shape) + content


def masked_crc(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def write_shard(path, payloads):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(record, payloads)))
    return path
