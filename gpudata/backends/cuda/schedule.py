"""A batch's work for the device. It is noted down while threads fill the slot, and queued after the one copy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device
from gpudata.backends.cuda.memory import ALIGNMENT, Block, Pool, Slot
from gpudata.backends.cuda.sources import THREADS
from indexers.base.arena import Array, Bytes
from indexers.base.errors import DataError

DECODE, AUGMENT = "gpu_decode", "gpu_augment"


class Schedule:
    """The kernels and copies of one batch, which are noted down until `run`, and the pool's blocks that they write."""

    def __init__(self, device: Device, slot: Slot, pool: Pool) -> None:
        self.device, self.slot, self._pool = device, slot, pool
        self._work: dict[str, list[Callable[[], object]]] = {DECODE: [], AUGMENT: []}
        self._awaited: list[Any] = []
        self._checks: list[tuple[Bytes, Callable[[int], DataError]]] = []
        self._blocks: dict[Block, Any] = {}  # with their leases, since noted work knows them by address alone

    def reserve(self, spans: Array) -> tuple[Any, Array]:
        """New memory from the pool, which may reach the user, and where pieces of these sizes start in it."""
        spans = -(-spans // ALIGNMENT) * ALIGNMENT
        block, memory = self._pool.take(int(spans.sum()))
        self._blocks[block] = memory
        return memory, spans.cumsum() - spans

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        memory, _ = self.reserve(np.array([math.prod(shape) * dtype.itemsize]))
        return array_in(memory, 0, shape, dtype)

    def holds(self, array: Any) -> bool:
        """Whether an array lies in memory that `reserve` gave."""
        return self._pool.block_of(array) in self._blocks

    def note_narrow(self, array: Any) -> None:
        """Record that an array in the pool holds no integer beyond 32 bits, which spares JAX's hand-over a look."""
        if (block := self._pool.block_of(array)) is not None:
            block.narrow.add(array.data.ptr)

    def forget_narrow(self) -> None:
        """Drop those records, for arrays that may have changed since."""
        for block in self._blocks:
            block.narrow.clear()

    def launch(
        self, name: str, threads: int, rows: int, *args: float, stage: str = AUGMENT, block: int = THREADS
    ) -> None:
        """Note down a kernel, with this many threads for each of `rows` images. Addresses are plain ints."""
        self.call(partial(self.device.launcher(name, threads, rows, block), args), stage)

    def call(self, work: Callable[[], object], stage: str = AUGMENT) -> None:
        """Note down `work`, which will run with the compute stream as the current one."""
        self._work[stage].append(work)

    def wait_for(self, event: Any) -> None:
        """Have the noted work wait for an event of another stream."""
        self._awaited.append(event)

    def flags(self, count: int, error: Callable[[int], DataError]) -> int:
        """The address of bytes for a kernel to set. If it sets any, `run` raises the error for the first."""
        flags = self.slot.take(count)
        self._checks.append((flags, error))
        return self.slot.send(flags)

    def run(self) -> None:
        """Queue all that was noted down. It waits only to read flags, and for JAX or TensorFlow to leave a block."""
        compute, awaited, checks = self.device.compute, self._awaited, self._checks
        self._awaited, self._checks = [], []
        fences = {fence for block in self._blocks for fence in block.fences}
        for fence in fences:
            fence.hold_thread()
        with self.device.launching:
            compute.wait_event(self.slot.upload())
            for event in awaited:
                compute.wait_event(event)
            if self._work[DECODE]:
                with self.slot.timed(DECODE, compute) as decoded:
                    _call_all(self._work[DECODE])
                    for flags, _ in checks:
                        self.slot.download(flags, compute)
            for fence in fences:
                fence.hold_stream(compute)
            with self.slot.timed(AUGMENT, compute) as ready:
                _call_all(self._work[AUGMENT])
        for block in self._blocks:
            block.ready, block.fences = ready, []
        for flags, error in checks:
            decoded.synchronize()
            if flags.any():
                raise error(int(flags.argmax()))

    def end(self) -> None:
        """Drop what never ran, and let go of the blocks. An exception's traceback may keep the schedule for long."""
        self._work, self._checks, self._blocks = {}, [], {}


def array_in(memory: Any, offset: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    return cupy.ndarray(tuple(shape), dtype, cupy.cuda.MemoryPointer(memory, offset))


def _call_all(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
    calls.clear()
