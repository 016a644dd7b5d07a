"""Decoding chunks and copying parts of them into boxes, in compiled code."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.base.arena import Array, Bytes
from indexers.base.crc import masked_crc
from indexers.base.intrinsics import array_at, load_le32
from indexers.base.jit import inline, intrinsic, routine
from indexers.formats.chunked.steps import (
    BLOSC,
    CHECK_BLOSC,
    CRC32C,
    FLETCHER32,
    FREE_INFLATER,
    GZIP,
    LZ4,
    LZF,
    NEW_INFLATER,
    SHUFFLE,
    ZLIB,
    ZSTD,
)
from indexers.storage.syscalls import address_in, int64

START, NBYTES, SKIPPED, DECODED = range(4)  # columns of a table of chunks
SOURCE, TARGET, EXTENTS = range(3)  # of a table of pieces. The extents are followed by both sides' strides

_ONES, _MASK_DELTA = 0xFFFFFFFF, 0xA282EAD8
_MOST_FOR_C = 2**31 - 1  # some of the functions count in ints
_FLETCHER_BYTES = 2**20  # whose sums cannot overflow


@intrinsic
def _call(_typing: Any, _function: Any, _a: Any, _b: Any, _c: Any, _d: Any, _e: Any, _f: Any) -> Any:
    """Call the C function at an address. Six integers travel in registers, so one that takes fewer ignores the rest."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(word, [word] * 6).as_pointer()), args[1:])

    return types.int64(*[types.int64] * 7), build


@intrinsic
def _copy(_typing: Any, _target: Any, _source: Any, _nbytes: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build


@routine
def find_cells(numbers: Array, starts: Array, counts: Array, cells: Array, out: Array) -> None:
    """Where each cell stands among the `counts[k]` ascending numbers from `starts[k]` on, or -1."""
    for k in range(len(cells)):
        low, high = starts[k], starts[k] + counts[k]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if numbers[middle] < cells[k] else (low, middle)
        out[k] = low if low < starts[k] + counts[k] and numbers[low] == cells[k] else -1


@routine
def unpack(
    functions: Array,
    steps: Array,
    data: Bytes,
    chunks: Array,
    bounds: Array,
    pieces: Array,
    itemsize: int,
    fill: Bytes,
    scratch: Bytes,
    out: Bytes,
) -> tuple[int, int]:
    """Decode chunks and copy their pieces, which for chunk k are `pieces[bounds[k] : bounds[k + 1]]`.

    Gives the first chunk that fails and its step, or -1. The step after the last is the check of its length.

    chunks: NBYTES is -1 for one that is absent. SKIPPED has a bit for each step, the last step's lowest.
    fill: a line of what absent chunks hold.
    scratch: eight bytes, and then two halves with room for a chunk at any step.
    """
    room, word = (len(scratch) - 8) // 16 * 8, address_in(scratch)
    inflater = _call(functions[NEW_INFLATER], 0, 0, 0, 0, 0, 0) if functions[NEW_INFLATER] else 0
    failed, step = -1, 0
    for k in range(len(chunks)):
        source, nbytes = address_in(data) + chunks[k, START], chunks[k, NBYTES]
        is_absent, step = nbytes < 0, 0
        while nbytes >= 0 and step < len(steps):
            code = steps[step, 0]
            if chunks[k, SKIPPED] >> (len(steps) - 1 - step) & 1:
                pass
            elif (code == CRC32C) | (code == FLETCHER32):
                nbytes = nbytes - 4 if nbytes >= 4 and _has_its_sum(code, source, nbytes - 4) else -1
            else:
                target = word + 8 + (room if source == word + 8 else 0)
                if code == SHUFFLE:
                    nbytes = _unshuffle(source, nbytes, target, steps[step, 1]) if nbytes <= room else -1
                else:
                    nbytes = _expand(functions, code, inflater, source, nbytes, target, room, word)
                source = target
            step += nbytes >= 0
        if not is_absent and nbytes != chunks[k, DECODED]:
            failed = k
            break
        source = address_in(fill) if is_absent else source
        for piece in range(bounds[k], bounds[k + 1]):
            _place(pieces[piece], itemsize, source, is_absent, address_in(out))
    if inflater:
        _call(functions[FREE_INFLATER], inflater, 0, 0, 0, 0, 0)
    return failed, step


@inline
def _expand(
    functions: Array, code: int, inflater: int, source: int, nbytes: int, target: int, room: int, word: int
) -> int:
    """Decompress, and give the length or a negative number. `word` is the address of room for a size_t."""
    function, most = functions[code], min(room, _MOST_FOR_C)
    if (code == ZLIB) | (code == GZIP):
        failed = not inflater or np.int32(_call(function, inflater, source, nbytes, target, room, word))
        return -1 if failed else int64(array_at(word, 1, np.int64)[0])
    if code == ZSTD:
        return int64(_call(function, target, room, source, nbytes, 0, 0))
    if code == BLOSC and np.int32(_call(functions[CHECK_BLOSC], source, nbytes, word, 0, 0, 0)) == 0:
        return int64(np.int32(_call(function, source, target, most, 1, 0, 0)))
    if code == LZ4 and 4 <= nbytes <= _MOST_FOR_C:  # numcodecs puts the length first
        return int64(np.int32(_call(function, source + 4, target, nbytes - 4, most, 0, 0)))
    if code == LZF and 0 < nbytes <= _MOST_FOR_C:
        return int64(np.int32(_call(function, source, nbytes, target, most, 0, 0))) or -1
    return -1


@inline
def _has_its_sum(code: int, source: int, nbytes: int) -> bool:
    """Whether some bytes are followed by their checksum."""
    data = array_at(source, nbytes + 4, np.uint8)
    stored = int64(load_le32(data, nbytes))
    if code == CRC32C:
        return bool(masked_crc(data, 0, nbytes) == ((stored >> 15 | stored << 17) + _MASK_DELTA) & _ONES)
    low = high = 0
    for first in range(0, nbytes, _FLETCHER_BYTES):
        for at in range(first, min(first + _FLETCHER_BYTES, nbytes), 2):
            low += int64(data[at]) << 8 | (int64(data[at + 1]) if at + 1 < nbytes else 0)
            high += low
        low, high = low % 0xFFFF, high % 0xFFFF
    return (low == (stored & 0xFFFF) % 0xFFFF) & (high == (stored >> 16) % 0xFFFF)


@inline
def _unshuffle(source: int, nbytes: int, target: int, size: int) -> int:
    """Interleave `size` planes of bytes. What is left over follows as it is."""
    count = nbytes // size
    if size == 2:
        a, b = array_at(source, count, np.uint8), array_at(source + count, count, np.uint8)
        halves = array_at(target, count, np.uint16)
        for k in range(count):
            halves[k] = np.uint16(a[k]) | np.uint16(b[k]) << 8
    elif size == 4:
        a, b = array_at(source, count, np.uint8), array_at(source + count, count, np.uint8)
        c, d = array_at(source + 2 * count, count, np.uint8), array_at(source + 3 * count, count, np.uint8)
        words = array_at(target, count, np.uint32)
        for k in range(count):
            words[k] = np.uint32(a[k]) | np.uint32(b[k]) << 8 | np.uint32(c[k]) << 16 | np.uint32(d[k]) << 24
    else:
        for plane in range(size if count else 0):
            a, b = array_at(source + plane * count, count, np.uint8), array_at(target + plane, nbytes - plane, np.uint8)
            for k in range(count):
                b[k * size] = a[k]
    _copy(target + count * size, source + count * size, nbytes - count * size)
    return nbytes


@inline
def _place(piece: Array, itemsize: int, source: int, is_line: bool, target: int) -> None:
    """Copy a piece, in runs as long as both sides allow. With `is_line`, every line comes from `source` itself."""
    ndim = (len(piece) - EXTENTS) // 3
    extents, from_strides, to_strides = piece[EXTENTS:], piece[EXTENTS + ndim :], piece[EXTENTS + 2 * ndim :]
    moves = 0 if is_line else 1
    axis, run = (ndim - 2, extents[ndim - 1] * itemsize) if is_line else (ndim - 1, itemsize)
    while not is_line and axis >= 0 and (extents[axis] == 1 or from_strides[axis] == run == to_strides[axis]):
        run *= extents[axis]
        axis -= 1
    count, from_step, to_step = (
        (extents[axis], from_strides[axis] * moves, to_strides[axis]) if axis >= 0 else (1, 0, 0)
    )
    sheets = 1
    for outer in range(axis):
        sheets *= extents[outer]
    for sheet in range(sheets):
        start, end, rest = source + piece[SOURCE] * moves, target + piece[TARGET], sheet
        for outer in range(axis - 1, -1, -1):
            start += rest % extents[outer] * from_strides[outer] * moves
            end += rest % extents[outer] * to_strides[outer]
            rest //= extents[outer]
        for k in range(count):
            _copy(end + k * to_step, start + k * from_step, run)
