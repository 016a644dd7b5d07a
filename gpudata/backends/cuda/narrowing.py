"""Whether 64-bit integers fit in 32 bits. JAX narrows what it takes by DLPack, and wraps the rest in silence."""

import threading
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.pool import Block
from gpudata.backends.cuda.sources import THREADS, VALUES_A_THREAD
from indexers.arena import Array

_RANGES = {"i": (-(2**31), 2**31 - 1), "u": (0, 2**32 - 1)}


def is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _RANGES and dtype.itemsize == 8


def fits_32_bits(array: Array) -> bool:
    least, most = _RANGES[array.dtype.kind]
    return least <= int(array.min()) and int(array.max()) <= most


class RangeCheck:
    """`fits_32_bits` for arrays that were made on the device. It has its own stream, and so waits for no training."""

    def __init__(self, device: Device) -> None:
        self._kernel, self._flag = device.kernel("find_outside"), device.allocate(1, pinned=True)
        self._stream, self._lock = cupy.cuda.Stream(non_blocking=True), threading.Lock()

    def fits(self, array: Any, block: Block) -> bool:
        flag, stream, count = self._flag, self._stream, array.nbytes // 8
        grid = (count // (THREADS * VALUES_A_THREAD) + 1,)
        with self._lock, stream:
            flag.host[0] = 0
            runtime.memcpyAsync(flag.address, flag.host_address, 1, runtime.memcpyHostToDevice, stream.ptr)
            stream.wait_event(block.ready)
            self._kernel(grid, (THREADS,), (array.data.ptr, count, *_RANGES[array.dtype.kind], flag.address))
            runtime.memcpyAsync(flag.host_address, flag.address, 1, runtime.memcpyDeviceToHost, stream.ptr)
            stream.record(cupy.cuda.Event(block=True, disable_timing=True)).synchronize()
            return not flag.host[0]
