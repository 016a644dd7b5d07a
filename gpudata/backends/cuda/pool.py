"""Device memory for batches. It is written again only when no view of it lives and its readers' work is done."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import cupy

from gpudata.backends.cuda.device import Allocation, Device

ALIGNMENT = 256  # of every array, as DLPack asks

_SMALLEST_BYTES = 1 << 16
_SIZES_AN_OCTAVE_BITS = 3


class Fence(ABC):
    """The end of a reader's work on a block. After both waits, later kernels of ours come after that work."""

    @abstractmethod
    def has_passed(self) -> bool:
        """Whether that work is known to be done. It never waits."""

    def hold_thread(self) -> None:
        """Wait on the host. That may take a training step, so hold no lock."""
        return

    def hold_stream(self, stream: Any) -> None:
        """Make a stream wait, and return at once."""
        return


class Reader(Hashable, Protocol):
    def fence(self) -> Fence:
        """Mark the work that it has queued so far. This runs in the user's thread."""


@dataclass(eq=False)
class Block:
    memory: Allocation
    ready: Any = None  # the event after its last write
    readers: set[Reader] = field(default_factory=set)
    fences: list[Fence] = field(default_factory=list)  # to pass before it is written
    narrow: set[int] = field(default_factory=set)  # addresses of 64-bit integer arrays known to fit in 32 bits

    def is_free(self) -> bool:
        return all(fence.has_passed() for fence in self.fences)


class _Lease:
    """Lives as long as any array on its block."""


class Pool:
    """It grows while the user holds all of it."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock, self._closed = device, threading.Lock(), False
        self._recycling = threading.Lock()  # not `_lock`, since a framework may be slow to queue a fence
        self._leased: dict[int, Block] = {}
        self._idle: list[Block] = []
        # A lease may end in any thread at any moment, so it only joins a queue: no lock, and no call to CUDA.
        self._being_read: deque[Block] = deque()
        self._returned: deque[Block] = deque()

    def take(self, nbytes: int) -> tuple[Block, Any]:
        """A block, and its memory as CuPy's arrays want it."""
        grain = 1 << max(nbytes.bit_length() - 1 - _SIZES_AN_OCTAVE_BITS, 0)
        size = max(-(-nbytes // grain) * grain, _SMALLEST_BYTES)
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            fitting = [one for one in self._idle if size <= one.memory.nbytes <= 2 * size]
            # If all are still being read, the one that has been idle longest will be free first.
            if block := next(chain(filter(Block.is_free, fitting), fitting), None):
                self._idle.remove(block)
                block.narrow.clear()
        block, lease = block or Block(self._device.allocate(size)), _Lease()
        self._leased[block.memory.address] = block
        weakref.finalize(lease, self._give_back, block).atexit = False
        return block, cupy.cuda.UnownedMemory(block.memory.address, block.memory.nbytes, lease, self._device.index)

    def block_of(self, array: Any) -> Block | None:
        return self._leased.get(array.data.mem.ptr)

    def recycle(self) -> None:
        """Put fences behind the blocks that the user has let go of. This runs in the user's thread."""
        fences: dict[Reader, Fence] = {}
        with self._recycling:
            # They are counted first, since a fence does not cover work on a block that is let go of after it.
            for block in [self._being_read.popleft() for _ in range(len(self._being_read))]:
                fences |= {reader: reader.fence() for reader in block.readers - fences.keys()}
                block.fences, block.readers = [fences[reader] for reader in block.readers], set()
                self._returned.append(block)

    def close(self) -> None:
        self._closed = True
        for blocks in (self._being_read, self._returned, self._idle):
            blocks.clear()

    def _give_back(self, block: Block) -> None:
        del self._leased[block.memory.address]
        if not self._closed:
            (self._being_read if block.readers else self._returned).append(block)
