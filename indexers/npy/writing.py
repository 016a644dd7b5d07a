"""The bytes of npy files."""

import functools
from typing import Any

import numpy as np
from numpy.lib.format import dtype_to_descr

from indexers.arena import Array, Bytes

_ALIGNMENT = 64


@functools.lru_cache(1024)
def header_of(dtype: np.dtype[Any], shape: tuple[int, ...], least: int = 0) -> bytes:
    """A header for values in C order, padded to at least `least` bytes. Equal arguments always give equal bytes."""
    text = repr({"descr": dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    version, width = (1, 2) if text.isascii() and max(len(text), least) < 2**16 - 2 * _ALIGNMENT else (3, 4)
    size = max(-(-(8 + width + len(text) + 1) // _ALIGNMENT) * _ALIGNMENT, least) - 8 - width
    return b"\x93NUMPY" + bytes([version, 0]) + size.to_bytes(width, "little") + text.ljust(size - 1) + b"\n"


def bytes_of(array: Array) -> Bytes:
    """The values in C order. The gaps in a structured dtype are zeroed, since they may hold anything."""
    if array.dtype.names:
        array, given = np.zeros(array.shape, array.dtype), array
        array[...] = given
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def encode_npy(array: Array) -> list[bytes | Bytes]:
    """The pieces of a file."""
    return [header_of(array.dtype, array.shape), bytes_of(array)]
