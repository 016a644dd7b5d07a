"""The memory on the way to the kernels, which is a ring of slots, and on the way from them, which is a pool of blocks.

A *slot* holds all that one batch sends to the GPU: stored bytes, decoded regions, tables and labels. Threads write
straight into its pinned memory, which has a twin on the device, and one copy for each of its few blocks moves that
there. So the device address of everything is known before the copy, and kernels can be noted down at once.

A *block* of the pool holds results, which may reach the user. Both kinds grow until they fit the batches, and are freed
only when the loader closes. They lie outside the pools of CuPy and the frameworks.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Protocol

import cupy
import numpy as np

from gpudata.backends.cuda.device import Allocation, Device, runtime
from gpudata.runtime.meter import Meter
from indexers.base.arena import SLACK, Arena, Array, Bytes, address_of
from indexers.codecs.raw import aligned

_SMALLEST_SLOT = 1 << 20
_HEADROOM = 1.25  # batches of random crops differ by a few per cent

ALIGNMENT = 256  # of every array, as DLPack asks

_SMALLEST_BLOCK = 1 << 16
_SIZES_AN_OCTAVE_BITS = 3


@dataclass
class _Block:
    """One allocation of a Stack, with how many of its bytes were handed out and how many were uploaded."""

    memory: Allocation
    used: int = 0
    due: int = 0  # of an inbox: how much the device needs
    sent: int = 0
    twin: Allocation | None = None  # of an inbox, once the device has needed any of it


class Stack:
    """Memory that is handed out in pieces, and taken back all at once. A batch that outgrows it adds a block."""

    def __init__(self, device: Device, pinned: bool, on_device: bool = True) -> None:
        self.blocks: list[_Block] = []
        self._allocate, self._lock = partial(device.allocate, pinned=pinned, on_device=on_device), threading.Lock()

    def take(self, nbytes: int) -> tuple[Allocation, int]:
        """The allocation of a new piece, and the piece's offset in it."""
        span = aligned(nbytes + SLACK)
        with self._lock:
            # Later blocks are larger, so a batch lies in few of them, and each costs a copy.
            for block in reversed(self.blocks):
                if block.used + span <= block.memory.nbytes:
                    break
            else:
                block = self._add(span)
            block.used += span
            return block.memory, block.used - span

    def address(self, nbytes: int) -> int:
        """The address of a new piece on the device."""
        memory, start = self.take(nbytes)
        return memory.address + start

    def piece(self, nbytes: int) -> Bytes:
        """A new piece of pinned memory."""
        memory, start = self.take(nbytes)
        return memory.host[start : start + nbytes]

    def find(self, address: int) -> tuple[_Block, int] | None:
        """The block in which a host address lies, and its offset there."""
        for block in reversed(self.blocks):
            if 0 <= (offset := address - block.memory.host_address) < block.used:
                return block, offset
        return None

    def reset(self) -> None:
        for block in self.blocks:
            block.used = block.due = block.sent = 0

    def _add(self, span: int) -> _Block:
        nbytes = max(span, _SMALLEST_SLOT, sum(block.used for block in self.blocks) // 2)
        self.blocks.append(_Block(self._allocate(int(nbytes * _HEADROOM))))
        return self.blocks[-1]


class Inbox(Arena):
    """The part of a slot that a dataset reads into. It is uploaded only as far as something in it was sent.

    Files that the host decodes, such as PNG, so take no room on the device.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.stack = device, Stack(device, pinned=True, on_device=False)

    def take(self, nbytes: int) -> Bytes:
        return self.stack.piece(nbytes)

    def send(self, data: Bytes) -> int:
        """The address that bytes have on the device after the next upload, or 0 if they do not lie here."""
        if not (found := self.stack.find(address_of(data))):
            return 0
        block, offset = found
        block.due = max(block.due, offset + len(data))
        block.twin = block.twin or self._device.allocate(block.memory.nbytes)
        return block.twin.address + offset

    def reset(self) -> None:
        self.stack.reset()


class Slot(Arena):
    """Pinned memory with a twin on the device, and scratch memory there. Several threads may take from it at once."""

    def __init__(self, device: Device, meter: Meter) -> None:
        self._device, self._meter = device, meter
        self._staged, self._scratch = Stack(device, pinned=True), Stack(device, pinned=False)
        self.inbox = Inbox(device)
        self._spans: deque[tuple[str, Any, Any]] = deque()
        self._settling = threading.RLock()
        self.in_use: list[object] = []  # what the device may be reading until the slot has settled

    def take(self, nbytes: int) -> Bytes:
        return self._staged.piece(nbytes)

    def scratch(self, nbytes: int) -> int:
        """The address of memory on the device alone."""
        return self._scratch.address(nbytes)

    def to_device(self, address: int) -> int:
        """What a host address will be on the device, or 0 if it is not in this slot."""
        found = self._staged.find(address)
        return found[0].memory.address + found[1] if found else 0

    def send(self, array: Array) -> int:
        """The address that an array has on the device after the next upload. One from elsewhere is copied in."""
        if array.flags.c_contiguous and (address := self.to_device(address_of(array))):
            return address
        memory, start = self._staged.take(array.nbytes)
        np.ndarray(array.shape, array.dtype, memory.host, start)[...] = array
        return memory.address + start

    def upload(self) -> Any:
        """Queue a copy of all that was taken since the last one. Gives the event of its end."""
        ends = [(one, one.due) for one in self.inbox.stack.blocks] + [(one, one.used) for one in self._staged.blocks]
        with self.timed("copy", stream := self._device.copy) as end:
            for block, due in ends:
                if nbytes := due - block.sent:
                    target = (block.twin or block.memory).address + block.sent
                    origin = block.memory.host_address + block.sent
                    runtime.memcpyAsync(target, origin, nbytes, runtime.memcpyHostToDevice, stream.ptr)
                    block.sent = due
        return end

    def download(self, host: Bytes, stream: Any) -> None:
        """Queue a copy of a piece's twin back into the piece, after a stream's kernels so far."""
        runtime.memcpyAsync(address_of(host), self.send(host), len(host), runtime.memcpyDeviceToHost, stream.ptr)

    def withhold(self) -> None:
        """Leave what was taken so far out of the next upload, to measure reading alone."""
        for block in self._staged.blocks:
            block.sent = block.used

    @contextmanager
    def timed(self, stage: str, stream: Any) -> Iterator[Any]:
        """Time a stream's work on the slot, and give the event of its end. `settle` waits only for timed work."""
        start, end = stream.record(cupy.cuda.Event()), cupy.cuda.Event(block=True)
        try:
            yield end
        finally:
            self._spans.append((stage, start, stream.record(end)))

    def settle(self) -> None:
        """Wait for the work that was queued, and put its times in the meter."""
        with self._settling:
            while self._spans:
                stage, start, end = self._spans.popleft()
                end.synchronize()
                self._meter.add(stage, cupy.cuda.get_elapsed_time(start, end) / 1000)

    def reset(self) -> None:
        self.settle()
        self.in_use.clear()
        self.inbox.reset()
        self._staged.reset()
        self._scratch.reset()

    def free(self) -> None:
        self.settle()
        for things in (self.in_use, self.inbox.stack.blocks, self._staged.blocks, self._scratch.blocks):
            things.clear()


class Fence(ABC):
    """The end of a reader's work on a block. Kernels that are queued after both of its holds come after that work."""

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
    """A stream or a framework that reads batches."""

    def fence(self) -> Fence:
        """Mark the work that it has queued so far. This runs in the user's thread."""


@dataclass(eq=False)
class Block:
    """An allocation of the pool, and what must be waited for before it is read or written."""

    memory: Allocation
    ready: Any = None  # the event after its last write
    readers: set[Reader] = field(default_factory=set)
    fences: list[Fence] = field(default_factory=list)  # to pass before it is written
    narrow: set[int] = field(default_factory=set)  # addresses of 64-bit integer arrays known to fit in 32 bits

    def is_free(self) -> bool:
        return all(fence.has_passed() for fence in self.fences)


class _Lease:
    """A claim on a block, which lives as long as any array on it."""


class Pool:
    """Device memory for batches, which grows while the user holds all of it.

    A block is written again only when no view of it lives and its readers' work is done.
    """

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
        size = max(-(-nbytes // grain) * grain, _SMALLEST_BLOCK)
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
