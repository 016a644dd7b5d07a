"""Giving a batch to its consumer with no copy: it must not read too early, and we must not write again too soon."""

import importlib
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.narrowing import RangeCheck, is_wide
from gpudata.backends.cuda.pool import Block, Pool, Reader
from gpudata.backends.cuda.readers import JaxReader, StreamReader, TensorFlowReader
from gpudata.backends.cuda.schedule import array_in
from gpudata.runtime.tensors import from_numpy
from indexers.errors import warn

_DEFAULT_STREAM = 1  # cudaStreamLegacy, which DLPack calls by the same number
_NO_WAIT = -1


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
    """One batch's. Use it in the user's thread, on the loader's device."""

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
        """The default stream counts as a reader too, since a batch is often fetched on a side stream for its use."""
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
    """CuPy's own export would make the consumer wait for this thread's stream, which did not write the array."""

    def __init__(self, array: Any, wait_on: Any) -> None:
        self._array, self._wait_on = array, wait_on

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        self._wait_on(_DEFAULT_STREAM if stream in (None, _NO_WAIT) else stream)
        return self._array.__dlpack__(stream=_NO_WAIT, **options)
