"""Giving a batch to the user's framework without a copy. It must not read too early, nor we write again too soon.

The stream that will read a batch is made to wait for it. That is the current one for CuPy and torch, and the one that
JAX names for arriving arrays. TensorFlow names none, so the user's thread waits.

The work that a *reader* has queued may still run when the user lets go of the batch. A *fence* marks the end of that
work, and later kernels that write the same memory wait for it. The readers are that stream and the default one for CuPy
and torch, and the compute stream of JAX or TensorFlow. No other stream is known here: torch ignores `record_stream` for
memory that it did not allocate.
"""

import importlib
import threading
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.memory import Block, Fence, Pool, Reader
from gpudata.backends.cuda.schedule import array_in
from gpudata.backends.cuda.sources import THREADS, VALUES_A_THREAD
from gpudata.runtime.tensors import from_numpy
from indexers.base.arena import Array
from indexers.base.errors import warn

_RANGES = {"i": (-(2**31), 2**31 - 1), "u": (0, 2**32 - 1)}

_DEFAULT_STREAM = 1  # cudaStreamLegacy, which DLPack calls by the same number
_NO_WAIT = -1


def is_wide(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _RANGES and dtype.itemsize == 8


def fits_32_bits(array: Array) -> bool:
    """Whether 64-bit integers fit in 32 bits. JAX narrows what it takes by DLPack, and wraps the rest in silence."""
    least, most = _RANGES[array.dtype.kind]
    return least <= int(array.min()) and int(array.max()) <= most


class RangeCheck:
    """`fits_32_bits` for arrays that were made on the device. Its own stream waits for no training step."""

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


@dataclass(frozen=True)
class StreamReader:
    """A CUDA stream that reads batches. Its fence is an event."""

    ptr: int
    owner: object = field(default=None, compare=False)  # keeps a CuPy stream from being destroyed

    def fence(self) -> Fence:
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, self.ptr)
        return _EventFence(event)


class _EventFence(Fence):
    def __init__(self, event: Any) -> None:
        self._event = event

    def has_passed(self) -> bool:
        return bool(self._event.done)

    def hold_stream(self, stream: Any) -> None:
        stream.wait_event(self._event)


# JAX and TensorFlow let go of an input once its work is queued, on a stream that they do not tell. That stream runs
# in order, so a tiny sum queued later marks the end of that work. A worker waits for it, and never the user's thread.


@dataclass(frozen=True)
class JaxReader:
    one: Any = field(compare=False)

    def fence(self) -> Fence:
        return _JaxFence(self.one + self.one)


class _JaxFence(Fence):
    def __init__(self, total: Any) -> None:
        self._total = total

    def has_passed(self) -> bool:
        return bool(self._total.is_ready())

    def hold_thread(self) -> None:
        self._total.block_until_ready()


@dataclass(frozen=True)
class TensorFlowReader:
    one: Any = field(compare=False)

    def fence(self) -> Fence:
        with importlib.import_module("tensorflow").device(self.one.device):
            return _TensorFlowFence(self.one + self.one)


class _TensorFlowFence(Fence):
    """A fence that cannot be asked without waiting, so it counts as passed once a thread has waited for it."""

    def __init__(self, total: Any) -> None:
        self._total, self._passed = total, False

    def has_passed(self) -> bool:
        return self._passed

    def hold_thread(self) -> None:
        self._total.numpy()
        self._passed = True


class Consumers:
    """What a loader's hand-overs have learnt about the frameworks. Each part is made when it is first needed."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.readers: dict[str, Reader] = {}

    @cached_property
    def range_check(self) -> RangeCheck:
        return RangeCheck(self.device)

    @cached_property
    def tensorflow_number(self) -> int | None:
        """The n of TensorFlow's GPU:n for our GPU, or None if it has none.

        It counts only the GPUs that it was told to use, and one that is split into logical devices several times.
        """
        config, number, index = importlib.import_module("tensorflow").config, 0, self.device.index
        visible = config.get_visible_devices("GPU")
        for ordinal, gpu in enumerate(config.list_physical_devices("GPU")):
            if gpu in visible:
                if ordinal == index:
                    return number
                number += len(config.get_logical_device_configuration(gpu) or [gpu])
        cause = f"TensorFlow does not use cuda:{index}, so each batch is copied back to the host"
        cure = 'Show both the same GPU with CUDA_VISIBLE_DEVICES, name its GPU as device="cuda:N", or use device="cpu"'
        warn(f"{cause}. {cure}", RuntimeWarning)
        return None

    def close(self) -> None:
        vars(self).pop("range_check", None)


class Handover:
    """The hand-over of one batch. Use it in the user's thread, on the loader's device."""

    def __init__(self, pool: Pool, framework: str | None, consumers: Consumers) -> None:
        self._pool, self._framework, self._consumers = pool, framework, consumers
        self._waits: set[tuple[int, int]] = set()

    def __call__(self, array: Any) -> Any:
        if not isinstance(array, cupy.ndarray) or (block := self._pool.block_of(array)) is None:
            return array
        if self._framework is None:
            stream = cupy.cuda.get_current_stream()
            self.read_on(block, stream.ptr, stream)
            return array
        library = importlib.import_module(self._framework)
        if self._framework == "torch":
            return library.from_dlpack(_Export(array, partial(self.read_on, block)))
        if self._framework == "jax":
            return self._to_jax(array, block, library)
        return self._to_tensorflow(array, block, library)

    def read_on(self, block: Block, stream: int, owner: object = None) -> None:
        """Let a stream read a block. So may the default stream, as a side stream often fetches batches for it."""
        self._wait(block, stream)
        block.readers |= {StreamReader(stream or _DEFAULT_STREAM, owner), StreamReader(_DEFAULT_STREAM)}

    def _wait(self, block: Block, stream: int) -> None:
        if (pair := (stream, block.ready.ptr)) not in self._waits:
            self._waits.add(pair)
            runtime.streamWaitEvent(*pair)

    def _to_jax(self, array: Any, block: Block, jax: Any) -> Any:
        if self._would_wrap(array, block, jax):
            return from_numpy(array.get(), "jax")  # which raises the error that names the value
        result, readers = jax.numpy.from_dlpack(_Export(array, partial(self._wait, block))), self._consumers.readers
        if "jax" not in readers:
            readers["jax"] = JaxReader(jax.device_put(np.float32(1), result.device))
        block.readers.add(readers["jax"])
        return result

    def _would_wrap(self, array: Any, block: Block, jax: Any) -> bool:
        if not is_wide(array.dtype) or not array.nbytes or array.data.ptr in block.narrow:
            return False
        narrows = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
        return narrows and not self._consumers.range_check.fits(array, block)

    def _to_tensorflow(self, array: Any, block: Block, tf: Any) -> Any:
        block.ready.synchronize()  # TensorFlow takes a bare capsule, and names no stream
        number, readers = self._consumers.tensorflow_number, self._consumers.readers
        if number is None or array.dtype == np.int32:  # it keeps int32 in host memory
            return tf.convert_to_tensor(array.get())
        result = tf.experimental.dlpack.from_dlpack(_renumbered(array, number).__dlpack__(stream=_NO_WAIT))
        if "tensorflow" not in readers:
            with tf.device(result.device):
                readers["tensorflow"] = TensorFlowReader(tf.identity(np.float32(1)))
        block.readers.add(readers["tensorflow"])
        return result


def _renumbered(array: Any, number: int) -> Any:
    """The same memory under another device number, since TensorFlow reads DLPack's as its own GPU:n."""
    memory = array.data.mem
    if memory.device_id == number:
        return array
    renumbered = cupy.cuda.UnownedMemory(memory.ptr, memory.size, memory, number)
    return array_in(renumbered, array.data.ptr - memory.ptr, array.shape, array.dtype)


class _Export:
    """A DLPack export that waits for our kernels alone. CuPy's own would wait for this thread's stream instead."""

    def __init__(self, array: Any, wait_on: Any) -> None:
        self._array, self._wait_on = array, wait_on

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self._wait_on(_DEFAULT_STREAM if stream in (None, _NO_WAIT) else stream)
        return self._array.__dlpack__(stream=_NO_WAIT, **options)
