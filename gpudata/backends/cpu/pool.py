"""Memory for batches, reused once the user has let go of every view of it."""

import math
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from indexers.arena import Array, Bytes, aligned_bytes, mapped_bytes

_SMALLEST_POOLED = 1 << 16  # malloc reuses smaller blocks by itself


class Pool:
    """Grows while the user holds all of it, and keeps at most `spare` idle blocks of each size."""

    def __init__(self, spare: int) -> None:
        self._idle: dict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=spare))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_POOLED:
            return aligned_bytes(nbytes).view(dtype).reshape(shape)
        size = 1 << (nbytes - 1).bit_length()  # pages that are never written cost nothing
        idle = self._idle[size]
        try:
            block = idle.pop()
        except IndexError:
            block = mapped_bytes(size)
        # NumPy makes `lease` the base of all its views, since its own base is no array.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, _give_back, weakref.ref(idle), block).atexit = False
        return lease.view(dtype).reshape(shape)

    def close(self) -> None:
        self._idle.clear()


def _give_back(idle: "weakref.ref[deque[Bytes]]", block: Bytes) -> None:
    if (blocks := idle()) is not None:
        blocks.append(block)
