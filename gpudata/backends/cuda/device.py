"""One GPU as a loader uses it: its streams, its kernels and its memory."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.sources import KERNELS, OPTIONS, THREADS, source
from indexers.base.arena import Bytes, address_of

runtime = cupy.cuda.runtime

_PORTABLE = 1  # cudaHostAllocPortable
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_MOST_ROWS = 65535  # along a grid's second axis

_kernels: dict[tuple[int, str], Any] = {}
_compiling = threading.Lock()


class Allocation:
    """Device memory, pinned memory, or both as twins. Freeing it waits for the whole device, so it is kept for reuse.

    CuPy's pools are passed by: they round sizes up, and reuse memory that another stream may still be reading.
    """

    def __init__(self, nbytes: int, pinned: bool, on_device: bool) -> None:
        self._memory = cupy.cuda.Memory(nbytes) if on_device else None
        self.address: int = 0 if self._memory is None else self._memory.ptr
        self.nbytes = nbytes
        self.host: Bytes = np.empty(0, np.uint8)
        if pinned:
            pointer = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes, _PORTABLE), 0)
            self.host = np.ndarray(nbytes, np.uint8, pointer)
        self.host_address = address_of(self.host)


class Device:
    """A GPU, made in a thread whose current device it is. Kernels run on `compute`, unless they decode JPEG."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.copy, self.compute = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        self.launching = threading.Lock()  # keeps a batch's work together, so that its events time it alone
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._counting = threading.RLock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it the current device. A user's thread gets its own back; ours stay, so device 0 gets no context."""
        previous = runtime.getDevice()
        runtime.setDevice(self.index)
        try:
            yield
        finally:
            if not threading.current_thread().name.startswith("gpudata"):
                runtime.setDevice(previous)

    def kernel(self, name: str) -> Any:
        if (key := (self.index, name)) not in _kernels:
            with _compiling:
                if key not in _kernels:
                    module = cupy.RawModule(code=source(KERNELS[name]), options=OPTIONS, name_expressions=[name])
                    _kernels[key] = module.get_function(name)
        return _kernels[key]

    def launcher(self, name: str, threads: int, rows: int, block: int = THREADS) -> Callable[[Any], object]:
        """What launches a kernel on the current stream, given a tuple of arguments, with `threads` for each row."""
        grid = (-(-threads // block), min(rows, _MOST_ROWS), -(-rows // _MOST_ROWS))
        return partial(self.kernel(name), grid, (block,))

    def allocate(self, nbytes: int, pinned: bool = False, on_device: bool = True) -> Allocation:
        try:
            with self.current():
                allocation = Allocation(nbytes, pinned, on_device)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(
                f"cuda:{self.index} has no room for {nbytes:,} bytes beside the loader's {self.memory()['device']:,}. "
                "Lower batch_size or prefetch, hold fewer batches, or keep JAX and TensorFlow from taking all memory"
            ) from error
        with self._counting:
            self._allocations.add(allocation)
        return allocation

    def memory(self) -> dict[str, int]:
        with self._counting:
            allocations = list(self._allocations)
        on_device = sum(one.nbytes for one in allocations if one.address)
        return {"device": on_device, "pinned": sum(len(one.host) for one in allocations)}
