"""Scratch memory that is reused, because page faults on fresh memory cost more than reading into it."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

ALIGNMENT = 64
SLACK = 64  # bytes after every piece that wide loads may touch
_SMALLEST_MAPPED, _SMALLEST_IN_HUGE_PAGES = 2**20, 2**22


def aligned_bytes(nbytes: int) -> Bytes:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def mapped_bytes(nbytes: int) -> Bytes:
    """Memory for a block that is reused for long.

    It goes back to the system when it dies, where malloc would keep it.
    """
    if nbytes >= _SMALLEST_MAPPED:
        with suppress(OSError):
            memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # as NumPy does, where the system has them
                memory.madvise(mmap.MADV_HUGEPAGE if nbytes >= _SMALLEST_IN_HUGE_PAGES else mmap.MADV_NORMAL)
            return np.frombuffer(memory, np.uint8)
    return aligned_bytes(nbytes)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class Arena:
    """Hands out pieces of one block. A piece is the taker's until `reset`. For one thread at a time."""

    def __init__(self, allocate: Callable[[int], Bytes] = aligned_bytes) -> None:
        self._allocate = allocate
        self._block: Bytes = np.empty(0, np.uint8)
        self._outgrown: list[Bytes] = []  # kept alive, since pieces are also known by address
        self._used = 0

    def take(self, nbytes: int) -> Bytes:
        """`nbytes` of undefined content, aligned to ALIGNMENT and followed by at least SLACK readable bytes."""
        span = (nbytes + SLACK + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        if self._used + span > len(self._block):
            self._outgrown.append(self._block)
            self._block, self._used = self._allocate(max(span + span // 4, 2 * len(self._block))), 0
        start, self._used = self._used, self._used + span
        return self._block[start : start + nbytes]

    def reset(self) -> None:
        self._outgrown.clear()
        self._used = 0
