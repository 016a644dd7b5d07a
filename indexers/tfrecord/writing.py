"""Encode Examples and frame records."""

from collections.abc import Mapping

import numpy as np

from indexers.arena import Array
from indexers.tfrecord import wire
from indexers.tfrecord.crc import masked_crc
from indexers.tfrecord.signature import header_for


def frame(payload: bytes) -> bytes:
    """The record that holds a payload. A shard is its records end to end."""
    # A writable copy, since a read-only array would be compiled for separately.
    crc = masked_crc(np.frombuffer(bytearray(payload), np.uint8), 0, len(payload))
    return b"".join([header_for(len(payload)), payload, crc.to_bytes(4, "little")])


def encode_example(features: Mapping[str, bytes | list[bytes] | Array]) -> bytes:
    """An Example with sorted keys. Arrays are flattened; their values must fit int64 or float32 exactly."""
    entries = (_field(1, name.encode()) + _field(2, _feature(name, features[name])) for name in sorted(features))
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def _feature(name: str, value: bytes | list[bytes] | Array) -> bytes:
    if isinstance(value, bytes | list):
        strings = [value] if isinstance(value, bytes) else value
        return _field(wire.BYTES, b"".join(_field(1, string) for string in strings))
    numbers = np.ravel(value)
    if numbers.dtype.kind == "f" and numbers.dtype.itemsize <= 4:
        kind, packed = wire.FLOATS, numbers.astype("<f4").tobytes()
    elif numbers.dtype.kind in "biu" and int(numbers.max(initial=0)) < 2**63:
        kind, packed = wire.INTEGERS, _varints(numbers.astype(np.int64).view(np.uint64))
    else:
        raise TypeError(f"an Example holds int64 and float32, so cast {name!r} ({numbers.dtype}) or pass its bytes")
    return _field(kind, _field(1, packed) if packed else b"")


def _varints(numbers: Array) -> bytes:
    shifts = np.arange(0, max(1, int(numbers.max(initial=0)).bit_length()), 7, dtype=np.uint64)
    rests = numbers[:, None] >> shifts
    septets = rests.astype(np.uint8) & 127 | (rests > 127).view(np.uint8) << 7
    return bytes(septets[(rests > 0) | (shifts == 0)].tobytes())


def _field(number: int, body: bytes) -> bytes:
    head, size = bytearray([number << 3 | 2]), len(body)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return b"".join([head, bytes([size]), body])
