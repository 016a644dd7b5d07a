"""Giving a batch to its consumer with no copy: it must not read too early, and we must not write again too soon."""

import importlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.pool import Block, Fence, Pool

_DEFAULT_STREAM = 1  # cudaStreamLegacy, which DLPack calls by the same number
_NO_WAIT = -1


@dataclass(frozen=True)
class _Stream:
    ptr: int
    owner: object = field(default=None, compare=False)  # keeps a CuPy stream from being destroyed

    def fence(self, device: Device) -> Fence:
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, self.ptr)
        return partial(device.compute.wait_event, event)


# JAX and TensorFlow let go of an input once its work is queued, on a stream that they do not tell. That stream runs
# in order, so a tiny sum queued later marks the end of that work. A worker waits for it, and never the user's thread.


@dataclass(frozen=True)
class _Jax:
    one: Any = field(compare=False)

    def fence(self, device: Device) -> Fence:
        fence: Fence = (self.one + self.one).block_until_ready
        return fence


@dataclass(frozen=True)
class _TensorFlow:
    one: Any = field(compare=False)

    def fence(self, device: Device) -> Fence:
        with importlib.import_module("tensorflow").device(self.one.device):
            fence: Fence = (self.one + self.one).numpy
        return fence


class Handover:
    """One batch's. Use it in the user's thread, on the loader's device."""

    def __init__(self, pool: Pool, framework: str | None, ones: dict[str, Any]) -> None:
        self._pool, self._framework, self._ones = pool, framework, ones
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
        """The default stream counts as a reader too, since a batch is often fetched on a side stream for its use."""
        self._wait(block, stream)
        block.readers |= {_Stream(stream or _DEFAULT_STREAM, owner), _Stream(_DEFAULT_STREAM)}

    def _wait(self, block: Block, stream: int) -> None:
        if (pair := (stream, block.ready.ptr)) not in self._waits:
            self._waits.add(pair)
            runtime.streamWaitEvent(*pair)

    def _to_jax(self, array: Any, block: Block, jax: Any) -> Any:
        result = jax.numpy.from_dlpack(_Export(array, partial(self._wait, block)))
        if "jax" not in self._ones:
            self._ones["jax"] = jax.device_put(np.float32(1), result.device)
        block.readers.add(_Jax(self._ones["jax"]))
        return result

    def _to_tensorflow(self, array: Any, block: Block, tf: Any) -> Any:
        block.ready.synchronize()  # TensorFlow takes a bare capsule, and names no stream
        if array.dtype == np.int32:  # which it keeps in host memory
            return tf.convert_to_tensor(array.get())
        result = tf.experimental.dlpack.from_dlpack(array.__dlpack__(stream=_NO_WAIT))
        if "tensorflow" not in self._ones:
            with tf.device(result.device):
                self._ones["tensorflow"] = tf.identity(np.float32(1))
        block.readers.add(_TensorFlow(self._ones["tensorflow"]))
        return result


class _Export:
    """CuPy's own export would make the consumer wait for this thread's stream, which did not write the array."""

    def __init__(self, array: Any, wait_on: Any) -> None:
        self._array, self._wait_on = array, wait_on

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self._wait_on(_DEFAULT_STREAM if stream in (None, _NO_WAIT) else stream)
        return self._array.__dlpack__(stream=_NO_WAIT, **options)
