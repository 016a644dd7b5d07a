"""Encode Examples and tensors, and frame records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.signature import masked_crc
from indexers.formats.tfrecord.tensor import BFLOAT16, CONTENT_FIELD, DTYPE_FIELD, SHAPE_FIELD, TYPES

TENSOR_CODES = {dtype: code for code, (dtype, _) in TYPES.items() if code != BFLOAT16 and not dtype.hasobject}

_FEW = 32  # integers, below which a loop is faster than NumPy


def frame(payload: bytes) -> bytes:
    """The record that holds a payload. A shard is its records end to end."""
    length = len(payload).to_bytes(8, "little")
    return b"".join([length, masked_crc(length), payload, masked_crc(payload)])


def encode_tensor(array: Array) -> bytes:
    """What `tf.io.serialize_tensor` gives, for a dtype in TENSOR_CODES."""
    axes = b"".join(_field(2, b"\x08" + _varint(length) if length else b"") for length in array.shape)
    content = _field(CONTENT_FIELD, array.tobytes()) if array.size else b""
    return b"".join([bytes([DTYPE_FIELD << 3, TENSOR_CODES[array.dtype]]), _field(SHAPE_FIELD, axes), content])


def encode_example(features: Mapping[str, bytes | list[bytes] | Array]) -> bytes:
    """An Example with sorted keys. Arrays are flattened; their values must fit int64 or float32 exactly."""
    return example_of({(name, False): encode_feature(name, value) for name, value in features.items()})


def example_of(entries: Mapping[Any, bytes]) -> bytes:
    """An Example of encoded Features, by (name, False). FeatureLists, by (name, True), make it a SequenceExample."""
    maps: dict[bool, list[bytes]] = {False: [], True: []}
    for (name, stepped), body in sorted(entries.items()):
        maps[stepped].append(_field(1, _field(1, name.encode()) + _field(2, body)))
    return _field(1, b"".join(maps[False])) + (_field(2, b"".join(maps[True])) if maps[True] else b"")


def encode_feature(name: str, value: bytes | list[bytes] | Array) -> bytes:
    if isinstance(value, bytes | list):
        strings = [value] if isinstance(value, bytes) else value
        return _field(wire.BYTES, b"".join(_field(1, string) for string in strings))
    numbers = np.ravel(value)
    if numbers.dtype.kind == "f" and numbers.dtype.itemsize <= 4:
        kind, packed = wire.FLOATS, numbers.astype("<f4").tobytes()
    elif numbers.dtype.kind in "biu" and (numbers.dtype != np.uint64 or int(numbers.max(initial=0)) < 2**63):
        kind, packed = wire.INTEGERS, _varints(numbers.astype(np.int64).view(np.uint64))
    else:
        raise TypeError(f"an Example holds int64 and float32, so cast {name!r} ({numbers.dtype}) or pass its bytes")
    return _field(kind, _field(1, packed) if packed else b"")


def _varints(numbers: Array) -> bytes:
    if len(numbers) < _FEW:
        return b"".join(map(_varint, numbers.tolist()))
    shifts = np.arange(0, max(1, int(numbers.max(initial=0)).bit_length()), 7, dtype=np.uint64)
    rests = numbers[:, None] >> shifts
    septets = rests.astype(np.uint8) & 127 | (rests > 127).view(np.uint8) << 7
    return bytes(septets[(rests > 0) | (shifts == 0)].tobytes())


def _varint(number: int) -> bytes:
    septets = bytearray()
    while number > 127:
        septets.append(number & 127 | 128)
        number >>= 7
    septets.append(number)
    return bytes(septets)


def _field(number: int, body: bytes) -> bytes:
    if len(body) < 128:
        return b"%c%c%b" % (number << 3 | 2, len(body), body)
    return b"%c%b%b" % (number << 3 | 2, _varint(len(body)), body)
