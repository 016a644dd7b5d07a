"""Reading many small files by name, without the GIL."""

import os

from numba import types

from indexers.base.arena import Array, Bytes
from indexers.base.jit import routine
from indexers.storage.syscalls import address_in, fill, int64

_INT, _WORD = types.int32, types.int64
_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_close = types.ExternalFunction("close", _INT(_INT))
_lseek = types.ExternalFunction("lseek", _WORD(_INT, _WORD, _INT))

_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe must not make it wait


@routine
def read_files(names: Bytes, out: Bytes, most: int, sizes: Array) -> None:
    """Read the k-th of some C strings' files to `out[k * most:]`, and set `sizes[k]`.

    What is absent, a link, too large or otherwise odd keeps its size, so that Python can look at it.
    """
    at = int64(0)
    for k in range(len(sizes)):
        descriptor = int64(_open(address_in(names) + at, _FLAGS))
        if descriptor >= 0:
            size = _lseek(descriptor, 0, os.SEEK_END)
            if 0 < size <= most and fill(descriptor, 0, out, k * most, size):
                sizes[k] = size
            _close(descriptor)
        while names[at]:
            at += 1
        at += 1
