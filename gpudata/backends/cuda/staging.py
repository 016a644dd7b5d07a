"""A slot of the ring: the memory that one batch passes through on its way to the kernels."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Allocation, Device, runtime
from gpudata.runtime.meter import Meter
from indexers.arena import SLACK, Arena, Array, Bytes, address_of
from indexers.arrays.raw import aligned

_SMALLEST_BYTES = 1 << 20
_HEADROOM = 1.25  # batches of random crops differ by a few per cent


@dataclass
class _Block:
    memory: Allocation
    used: int = 0
    sent: int = 0


class _Stack:
    """Hands out pieces. A batch that outgrows it adds a block. All are kept, as freeing waits for the whole device."""

    def __init__(self, device: Device, pinned: bool) -> None:
        self.blocks: list[_Block] = []
        self._device, self._pinned, self._lock = device, pinned, threading.Lock()

    def take(self, nbytes: int) -> tuple[Allocation, int]:
        span = aligned(nbytes + SLACK)
        with self._lock:
            # Later blocks are larger, so a batch lies in few of them, and each costs a copy.
            fitting = (block for block in reversed(self.blocks) if block.used + span <= block.memory.nbytes)
            block = next(fitting, None) or self._add(span)
            block.used += span
            return block.memory, block.used - span

    def reset(self) -> None:
        for block in self.blocks:
            block.used = block.sent = 0

    def _add(self, span: int) -> _Block:
        nbytes = max(span, _SMALLEST_BYTES, sum(block.used for block in self.blocks) // 2)
        self.blocks.append(_Block(self._device.allocate(int(nbytes * _HEADROOM), self._pinned)))
        return self.blocks[-1]


class Slot(Arena):
    """Pinned memory with a twin on the device, and scratch memory there. Several threads may take from it at once."""

    def __init__(self, device: Device, meter: Meter) -> None:
        self._device, self._meter = device, meter
        self._staged, self._scratch = _Stack(device, pinned=True), _Stack(device, pinned=False)
        self._spans: deque[tuple[str, Any, Any]] = deque()
        self._settling = threading.RLock()
        self.in_use: list[object] = []  # what the device may be reading until the slot has settled

    def take(self, nbytes: int) -> Bytes:
        memory, start = self._staged.take(nbytes)
        return memory.host[start : start + nbytes]

    def scratch(self, nbytes: int) -> int:
        """The address of memory on the device alone."""
        memory, start = self._scratch.take(nbytes)
        return memory.address + start

    def to_device(self, address: int) -> int:
        """What a host address will be on the device, or 0 if it is not in this slot."""
        for block in reversed(self._staged.blocks):
            if 0 <= (offset := address - block.memory.host_address) < block.used:
                return block.memory.address + offset
        return 0

    def send(self, array: Array) -> int:
        """The address that an array has on the device after the next upload. One from elsewhere is copied in."""
        if array.flags.c_contiguous and (address := self.to_device(address_of(array))):
            return address
        memory, start = self._staged.take(array.nbytes)
        np.ndarray(array.shape, array.dtype, memory.host, start)[...] = array
        return memory.address + start

    def upload(self) -> Any:
        """Queue a copy of all that was taken since the last one. Gives the event of its end."""
        with self.timed("copy", stream := self._device.copy) as end:
            for block in self._staged.blocks:
                if nbytes := block.used - block.sent:
                    target, origin = block.memory.address + block.sent, block.memory.host_address + block.sent
                    runtime.memcpyAsync(target, origin, nbytes, runtime.memcpyHostToDevice, stream.ptr)
                    block.sent = block.used
        return end

    def download(self, host: Bytes) -> None:
        """Queue a copy of a piece's twin back into the piece, after the kernels so far."""
        stream = self._device.compute
        runtime.memcpyAsync(address_of(host), self.send(host), len(host), runtime.memcpyDeviceToHost, stream.ptr)

    def withhold(self) -> None:
        """Never upload what was taken so far."""
        for block in self._staged.blocks:
            block.sent = block.used

    @contextmanager
    def timed(self, stage: str, stream: Any) -> Iterator[Any]:
        """Around all work on a stream that touches the slot. Gives the event that will mark its end."""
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
        self._staged.reset()
        self._scratch.reset()

    def free(self) -> None:
        self.settle()
        for things in (self.in_use, self._staged.blocks, self._scratch.blocks):
            things.clear()
