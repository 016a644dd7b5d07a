"""TensorProto, as `tf.io.serialize_tensor` and `tf.make_tensor_proto` write it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.limits import RECORD_BYTES

DTYPE_FIELD, SHAPE_FIELD, VERSION_FIELD, CONTENT_FIELD, STRINGS_FIELD = 1, 2, 3, 4, 8
BFLOAT16 = 14
_MAX_AXES = 32

# TensorFlow's code for a type: the dtype, and the field that lists values when there is no raw content.
TYPES = {
    code: (np.dtype(dtype), field)
    for code, dtype, field in [
        (1, "<f4", 5),
        (2, "<f8", 6),
        (3, "<i4", 7),
        (4, "u1", 7),
        (5, "<i2", 7),
        (6, "i1", 7),
        (7, "O", STRINGS_FIELD),
        (8, "<c8", 9),
        (9, "<i8", 10),
        (10, "?", 11),
        (BFLOAT16, "<u2", 13),
        (17, "<u2", 7),
        (18, "<c16", 12),
        (19, "<f2", 13),
        (22, "<u4", 16),
        (23, "<u8", 17),
    ]
}
_FIXED_WIDTH_FIELDS = (5, 6, 9, 12)


def parse_tensor(data: bytes) -> Array:
    """The array in a serialised tensor, in memory of its own. bfloat16 becomes float32, and strings are objects."""
    parts: dict[int, list[bytes]] = {}
    for number, value in _fields(data):
        parts.setdefault(number, []).append(value)
    code = _varint(parts.get(DTYPE_FIELD, [b"\0"])[-1], 0)[0]
    if code not in TYPES:
        raise _broken(f"its type code {code} is not one that NumPy can hold")
    dtype, listing = TYPES[code]
    if SHAPE_FIELD not in parts or parts.keys() - {DTYPE_FIELD, SHAPE_FIELD, VERSION_FIELD, CONTENT_FIELD, listing}:
        raise _broken("its fields are not a tensor's")
    shape = _shape(b"".join(parts[SHAPE_FIELD]))
    size = math.prod(shape)
    RECORD_BYTES.check(math.prod(filter(None, shape)) * dtype.itemsize)
    if content := parts.get(CONTENT_FIELD, [b""])[-1]:
        if len(content) != size * dtype.itemsize or dtype.hasobject:
            raise _broken(f"{len(content):,} bytes do not make {dtype.name} values of shape {shape}")
        values = np.frombuffer(content, dtype).copy()
    else:
        values = _filled(_listed(parts.get(listing, []), listing, dtype), size)
    if code == BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def _shape(message: bytes) -> tuple[int, ...]:
    axes = [dict(_fields(axis)) if number == 2 else None for number, axis in _fields(message)]
    if None in axes or len(axes) > _MAX_AXES:
        raise _broken("its shape is unknown or has too many axes")
    return tuple(_varint(axis.get(1, b"\0"), 0)[0] for axis in axes if axis is not None)


def _listed(runs: list[bytes], listing: int, dtype: np.dtype[Any]) -> Array:
    if listing == STRINGS_FIELD:
        return np.array(runs, object)
    packed = b"".join(runs)
    if listing in _FIXED_WIDTH_FIELDS:
        if len(packed) % dtype.itemsize:
            raise _broken("it ends inside a value")
        return np.frombuffer(packed, dtype).copy()
    numbers, at = [], 0
    while at < len(packed):
        number, at = _varint(packed, at)
        numbers.append(number)
    return np.array(numbers, np.uint64).astype(f"<u{dtype.itemsize}").view(dtype)


def _filled(values: Array, size: int) -> Array:
    """All `size` values of a tensor. TensorFlow leaves out the repeats of a last value, and lists nothing for zeros."""
    if len(values) > size:
        raise _broken(f"it lists {len(values):,} values for {size:,} places")
    if len(values) == 0:
        return np.full(size, b"" if values.dtype.hasobject else 0, values.dtype)
    return np.pad(values, (0, size - len(values)), "edge")


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the encoded value of each field."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        match tag & 7:
            case 0:
                at = _varint(message, start)[1]
            case 1 | 5:
                at = start + (8 if tag & 7 == 1 else 4)
            case 2:
                size, start = _varint(message, start)
                at = start + size
            case _:
                raise _broken("it is not a protobuf message")
        if at > len(message):
            raise _broken("it ends inside a field")
        yield tag >> 3, message[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value % 2**64, at + count + 1
    raise _broken("it ends inside a number")


def _broken(reason: str) -> DataError:
    return DataError(f"not a serialised tensor: {reason}", advice="Check the program that wrote it.")
