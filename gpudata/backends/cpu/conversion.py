"""Between stored dtypes and the working float. The dtype is a run-time code, so that one kernel serves them all."""

import numpy as np

from gpudata.backends.cpu.vectors import LINE_BYTES, stream_line
from indexers.base.arena import Array
from indexers.base.intrinsics import array_at
from indexers.base.jit import inline, routine

_INTEGERS = (f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
DTYPE_NAMES = ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64")
BOOL, UINT8, INT8, UINT16, INT16, UINT32, INT32, UINT64, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(13)
ITEMSIZES = (1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8)
_LOWEST = (0.0, 0.0, -(2.0**7), 0.0, -(2.0**15), 0.0, -(2.0**31), 0.0, -(2.0**63))
_HIGHEST = (1.0, 255.0, 127.0, 65535.0, 32767.0, 2.0**32 - 1, 2.0**31 - 1, 2.0**64 - 2048, 2.0**63 - 1024)


@inline
def _gather(source: Array, offsets: Array, start: int, plane: Array) -> None:
    for i in range(len(offsets)):
        plane[i] = source[np.uint64(start + offsets[i])]


@inline
def _take_every(stride: int, source: Array, start: int, count: int, plane: Array) -> None:
    for i in range(count):
        plane[i] = source[np.uint64(start + i * stride)]


@routine
def gather(address: int, extent: int, code: int, offsets: Array, even: bool, start: int, plane: Array) -> None:
    """Take the elements `start + offsets` of the `extent` at an address. `even` offsets have one stride."""
    count, first = len(offsets), start + offsets[0]
    stride = offsets[1] - offsets[0] if even and count > 1 else 0
    # The commonest strides are spelled out, since only constant ones vectorise.
    if code == UINT8 and stride == 3:
        _take_every(3, array_at(address, extent, np.uint8), first, count, plane)
    elif code == UINT8 and stride == -3:
        _take_every(-3, array_at(address, extent, np.uint8), first, count, plane)
    elif code == FLOAT32 and stride == 1:
        _take_every(1, array_at(address, extent, np.float32), first, count, plane)
    elif code == FLOAT32 and stride == -1:
        _take_every(-1, array_at(address, extent, np.float32), first, count, plane)
    elif code <= UINT8:
        _gather(array_at(address, extent, np.uint8), offsets, start, plane)
    elif code == FLOAT32:
        _gather(array_at(address, extent, np.float32), offsets, start, plane)
    elif code == FLOAT64:
        _gather(array_at(address, extent, np.float64), offsets, start, plane)
    elif code == INT8:
        _gather(array_at(address, extent, np.int8), offsets, start, plane)
    elif code == INT16:
        _gather(array_at(address, extent, np.int16), offsets, start, plane)
    elif code == UINT32:
        _gather(array_at(address, extent, np.uint32), offsets, start, plane)
    elif code == INT32:
        _gather(array_at(address, extent, np.int32), offsets, start, plane)
    elif code == UINT64:
        _gather(array_at(address, extent, np.uint64), offsets, start, plane)
    elif code == INT64:
        _gather(array_at(address, extent, np.int64), offsets, start, plane)
    else:
        _gather(array_at(address, extent, np.uint16), offsets, start, plane)
        if code != UINT16:
            for i in range(len(offsets)):
                bits = np.int32(plane[i])
                plane[i] = _from_float16(bits) if code == FLOAT16 else np.int32(bits << 16).view(np.float32)


@routine
def write_float32(values: Array, count: int, address: int, stream: bool) -> None:
    """`write` for float32 values and output, the commonest. It streams runs of whole cache lines, if asked to."""
    out = array_at(address, count, np.float32)
    if stream and (address | 4 * count) % LINE_BYTES == 0:
        for i in range(0, count, LINE_BYTES // 4):
            stream_line(values, i, out)
    else:
        for i in range(count):
            out[i] = values[i]


@routine
def write(values: Array, count: int, address: int, code: int) -> None:
    """Write the first `count` values to an address. Integers are rounded, and held within their range."""
    if code == FLOAT32:
        singles = array_at(address, count, np.float32)
        for i in range(count):
            singles[i] = values[i]
    elif code == FLOAT64:
        doubles = array_at(address, count, np.float64)
        for i in range(count):
            doubles[i] = values[i]
    elif code >= FLOAT16:
        halves = array_at(address, count, np.uint16)
        for i in range(count):
            value = np.float32(values[i])
            halves[i] = _to_float16(value) if code == FLOAT16 else _to_bfloat16(value)
    elif code <= INT16:
        real = values.dtype.type
        low, high = real(_LOWEST[code]), real(_HIGHEST[code])
        if code <= INT8:
            octets = array_at(address, count, np.uint8)
            for i in range(count):
                octets[i] = np.int32(np.rint(min(max(values[i], low), high)))
        else:
            shorts = array_at(address, count, np.uint16)
            for i in range(count):
                shorts[i] = np.int32(np.rint(min(max(values[i], low), high)))
    else:
        for i in range(count):
            wide = np.rint(min(max(np.float64(values[i]), _LOWEST[code]), _HIGHEST[code]))
            word = np.uint64(wide) if wide >= 0 else np.uint64(np.int64(wide))
            if code <= INT32:
                array_at(address, count, np.uint32)[i] = word
            else:
                array_at(address, count, np.uint64)[i] = word


@inline
def _to_float16(value: np.float32) -> np.int32:
    """Round to nearest even in integer arithmetic, which vectorises on any CPU."""
    bits = np.float32(value).view(np.int32)
    size = np.int32(bits & 0x7FFFFFFF)
    normal = np.int32(size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # Adding 0.5 lets the float unit round to the spacing of subnormals.
    subnormal = np.float32(abs(value) + np.float32(0.5)).view(np.int32) - (126 << 23)
    half = np.int32(subnormal) if size < 113 << 23 else np.int32(min(normal, np.int32(0x7C00)))
    return np.int32((np.int32(0x7E00) if size > 0x7F800000 else half) | (bits >> 16 & 0x8000))


@inline
def _to_bfloat16(value: np.float32) -> np.int32:
    bits = np.float32(value).view(np.int32)
    return np.int32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) if value == value else np.int32(0x7FC0)


@inline
def _from_float16(bits: np.int32) -> np.float32:
    size, sign = bits & 0x7FFF, np.float32(-1 if bits & 0x8000 else 1)
    if size < 0x400:
        return sign * np.float32(size * 2.0**-24)
    exponent_shift = (224 if size >= 0x7C00 else 112) << 23
    return sign * np.int32((size << 13) + exponent_shift).view(np.float32)
