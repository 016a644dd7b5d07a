"""Arrays as the bytes that are written, hashed or compared."""

import numpy as np

from indexers.base.arena import Array, Bytes


def bytes_of(array: Array) -> Bytes:
    """The values in C order. The gaps in a structured dtype are zeroed, since they may hold anything."""
    if array.dtype.names:
        array, given = np.zeros(array.shape, array.dtype), array
        array[...] = given
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
