"""Reading files from compiled code, so that a whole batch is read without the GIL. See `FileSet.run`."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types
from numba.core import cgutils

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import load_le32, load_le64
from indexers.base.jit import inline, intrinsic, routine
from indexers.storage.handles import CTIME_NS, DESCRIPTOR, DOUBTED, FAILED, MTIME_NS, NAME, OUTCOME, SIZE, UNOPENED

# The cast to int64 in compiled code. Constants take it too, or numba compiles a function again for each literal.
int64 = cast(Callable[[Any], int], np.int64)

_INT, _WORD = types.int32, types.int64
_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_close = types.ExternalFunction("close", _INT(_INT))
_pread = types.ExternalFunction("pread", _WORD(_INT, _WORD, _WORD, _WORD))
_lseek = types.ExternalFunction("lseek", _WORD(_INT, _WORD, _INT))
_statx = types.ExternalFunction("statx", _INT(_INT, _WORD, _INT, _INT, _WORD))

_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_WARY_FLAGS = _OPEN_FLAGS | os.O_NOFOLLOW | os.O_NONBLOCK  # for what no index lists: a pipe must not make it wait
_MOST_AT_ONCE = 2**30  # some systems refuse more
_TRIES = 3  # a signal may interrupt a read, and errno is out of reach

# From statx(2). Unlike `struct stat`, its layout is the same on every processor.
_AT_EMPTY_PATH, _WANT_NLINK_TIMES_SIZE = 0x1000, 0x2C4
_STATX_BYTES, _NLINK_AT, _SIZE_AT, _CTIME_AT, _MTIME_AT = 256, 16, 40, 96, 112


@intrinsic
def _statx_buffer(_typing: Any) -> Any:
    """A `struct statx` on the stack."""
    array_type = types.Array(types.uint8, 1, "C")

    def build(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        word = context.get_value_type(_WORD)
        array = context.make_array(array_type)(context, builder)
        data = builder.bitcast(cgutils.alloca_once(builder, word, _STATX_BYTES // 8), array.data.type)
        sizes = {"shape": [word(_STATX_BYTES)], "strides": [word(1)], "itemsize": word(1)}
        context.populate_array(array, data=data, meminfo=None, **sizes)
        return array._getvalue()

    return array_type(), build


@intrinsic
def address_in(_typing: Any, array: Any) -> Any:
    """The address of an array's first element."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.ptrtoint(data, context.get_value_type(_WORD))

    return _WORD(array), build


if hasattr(ctypes.CDLL(None), "statx"):

    @inline
    def _unchanged(descriptor: int, size: int, mtime_ns: int, ctime_ns: int, empty_name: int) -> bool:
        facts = _statx_buffer()
        if _statx(descriptor, empty_name, _AT_EMPTY_PATH, _WANT_NLINK_TIMES_SIZE, address_in(facts)) != 0:
            return False
        now_ns = int64(load_le64(facts, _MTIME_AT)) * 10**9 + int64(load_le32(facts, _MTIME_AT + 8))
        touched_ns = int64(load_le64(facts, _CTIME_AT)) * 10**9 + int64(load_le32(facts, _CTIME_AT + 8))
        untouched = (ctime_ns == 0) | (touched_ns == ctime_ns)
        linked = load_le32(facts, _NLINK_AT) != 0
        return bool(linked & untouched & (int64(load_le64(facts, _SIZE_AT)) == size) & (now_ns == mtime_ns))

else:

    @inline
    def _unchanged(descriptor: int, size: int, mtime_ns: int, ctime_ns: int, empty_name: int) -> bool:
        return False  # so Python looks


@inline
def acquire(handles: Array, k: int, names: Bytes) -> Any:
    """A descriptor for a handle. If it is -1, reads fail."""
    if handles[k, DESCRIPTOR] >= 0:
        return handles[k, DESCRIPTOR]
    return int64(_open(address_in(names) + handles[k, NAME], _OPEN_FLAGS))


@inline
def release(handles: Array, k: int, names: Bytes, descriptor: int, succeeded: bool) -> None:
    """Record how reading went, and whether the file is still the one that was indexed."""
    if descriptor < 0:
        handles[k, OUTCOME] = UNOPENED
    elif not succeeded:
        handles[k, OUTCOME] = FAILED
    elif not _unchanged(descriptor, handles[k, SIZE], handles[k, MTIME_NS], handles[k, CTIME_NS], address_in(names)):
        handles[k, OUTCOME] = DOUBTED
    if descriptor != handles[k, DESCRIPTOR]:
        _close(descriptor)


@inline
def fill(descriptor: int, offset: int, out: Bytes, start: int, nbytes: int) -> bool:
    """Read exactly `nbytes` to `out[start:]`."""
    if (start < 0) | (nbytes < 0) | (nbytes > len(out) - start):
        return False
    done = failures = 0
    while (done < nbytes) & (failures < _TRIES):
        wanted = nbytes - done if nbytes - done < _MOST_AT_ONCE else _MOST_AT_ONCE
        count = _pread(descriptor, address_in(out) + start + done, wanted, offset + done)
        if count > 0:
            done += count
        else:
            failures += 1
    return done == nbytes


@routine
def read_ranges(
    handles: Array, names: Bytes, numbers: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array
) -> int:
    """Copy ranges to `out`. Those of one file must be neighbours, and those that touch are read as one."""
    k = int64(0)
    while k < len(numbers):
        first, succeeded = k, True
        descriptor = acquire(handles, first, names)
        while k < len(numbers) and numbers[k] == numbers[first]:
            offset, start, nbytes = offsets[k], starts[k], sizes[k]
            k += 1
            while k < len(numbers) and numbers[k] == numbers[first]:
                if (offsets[k] != offset + nbytes) | (starts[k] != start + nbytes):
                    break
                nbytes += sizes[k]
                k += 1
            succeeded &= fill(descriptor, offset, out, start, nbytes)
        release(handles, first, names, descriptor, succeeded)
    return 0


@routine
def read_files(names: Bytes, out: Bytes, most: int, sizes: Array) -> None:
    """Read whole files, whose paths are C strings end to end. File k goes to `out[k * most:]`, and sets `sizes[k]`.

    What is absent, a link, too large or otherwise odd keeps its size, so that Python can look at it.
    """
    at = int64(0)
    for k in range(len(sizes)):
        descriptor = int64(_open(address_in(names) + at, _WARY_FLAGS))
        if descriptor >= 0:
            size = _lseek(descriptor, 0, os.SEEK_END)
            if 0 < size <= most and fill(descriptor, 0, out, k * most, size):
                sizes[k] = size
            _close(descriptor)
        while names[at]:
            at += 1
        at += 1
