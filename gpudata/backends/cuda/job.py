"""The GPU's work on one batch. Its results are promises until `deliver` queues the copy and the kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.base import Job, Rendered, Rendering
from gpudata.backends.cuda.device import runtime
from gpudata.backends.cuda.fetching import READ_BACK, DevicePixels, Fetcher, cropped
from gpudata.backends.cuda.narrowing import fits_32_bits, is_wide
from gpudata.backends.cuda.pool import ALIGNMENT
from gpudata.backends.cuda.rendering import C_NAMES, Renderer, frames_of
from gpudata.backends.cuda.schedule import Schedule, array_in
from gpudata.backends.cuda.sources import VALUES_A_THREAD
from gpudata.backends.program import Program
from gpudata.datasets.held import HeldPixels
from gpudata.runtime.meter import Meter
from indexers.arena import Array
from indexers.pixels import Pixels


class CudaJob(Job):
    """Use it with the compute stream as the current one. That also orders what a MapBatch does."""

    def __init__(self, schedule: Schedule, fetcher: Fetcher, meter: Meter, until: str | None) -> None:
        self._schedule, self._fetcher, self._meter, self._until = schedule, fetcher, meter, until

    def render(self, rendering: Rendering) -> Rendered:
        pixels, program, whole = rendering.pixels, Program(rendering), rendering.plan.needs_mean_grey
        regions = frames_of(pixels.sizes) if whole else program.regions
        views = self._fetcher.fetch(pixels, regions, program.chunks(self._fetcher.workers.count))
        out, addresses = self._allocate(rendering, program)
        if self._until == "read":
            self._schedule.slot.withhold()
        elif self._until is None:
            renderer = Renderer(self._schedule, rendering, program)
            if whole:
                renderer.set_mean_grey(views, regions)
                views = cropped(views, program.regions, pixels.dtype.itemsize)
            renderer.render(views, addresses)
        return out

    def as_pixels(self, images: Rendered, channels_first: bool) -> Pixels:
        if all(isinstance(one, np.ndarray) for one in leaves(images)):
            return HeldPixels(images, channels_first)
        return DevicePixels(self._own(images), channels_first, self._read_back)

    def stack(self, frames: Sequence[Rendered]) -> Rendered:
        """They lie one after another already."""
        return cupy.ndarray((len(frames), *frames[0].shape), frames[0].dtype, frames[0].data)

    def blend(self, images: Rendered, shift: int, share: float) -> Rendered:
        return self._mix(f"blend<{C_NAMES[images.dtype]}>", images, math.prod(images.shape[1:]), shift, share)

    def paste(self, images: Rendered, shift: int, window: tuple[slice, ...]) -> Rendered:
        axes = [(length, *part.indices(length)[:2]) for length, part in zip(images.shape[1:], window, strict=True)]
        return self._mix("paste", images, images.dtype.itemsize, shift, self._schedule.slot.send(np.array(axes)))

    def deliver(self, batch: dict[str, Any]) -> dict[str, Any]:
        self._schedule.forget_narrow()  # a MapBatch may have written to what was delivered to it
        delivered = dict(zip(batch, self._own(list(batch.values()), ALIGNMENT), strict=True))
        self._schedule.run()
        return delivered

    def to_host(self, array: Any) -> Array:
        if not isinstance(array, cupy.ndarray):
            return np.asarray(array)
        host: Array = array.get()
        return host

    def _allocate(self, rendering: Rendering, program: Program) -> tuple[Rendered, Array]:
        plan, count = rendering.plan, len(program.sizes)
        shapes, channels = program.sizes[: 1 if program.is_dense else None].tolist(), [plan.channels]
        shapes = [channels + size if rendering.channels_first else size + channels for size in shapes]
        nbytes = program.sizes.prod(axis=1) * (plan.channels * plan.dtype.itemsize)
        if program.is_dense:
            out = self._schedule.empty((count, *shapes[0]), plan.dtype)
            return out, out.data.ptr + nbytes.cumsum() - nbytes
        by_sample = nbytes.reshape(len(plan.sizes), -1)  # a sample's frames, which `stack` wants without gaps
        memory, starts = self._schedule.reserve(by_sample.sum(axis=1))
        starts = (starts[:, np.newaxis] + by_sample.cumsum(axis=1) - by_sample).ravel()
        images = [array_in(memory, *place, plan.dtype) for place in zip(starts.tolist(), shapes, strict=True)]
        return images, memory.ptr + starts

    def _mix(self, kernel: str, images: Rendered, *args: float) -> Rendered:
        images, out = self._own(images), self._schedule.empty(images.shape, images.dtype)
        threads = math.prod(out.shape[1:]) // VALUES_A_THREAD + 1
        self._schedule.launch(kernel, threads, len(out), images.data.ptr, out.data.ptr, len(out), *args)
        return out

    def _own(self, values: Any, alignment: int = 1) -> Any:
        """Arrays of numbers, alone or in lists, as contiguous arrays in the pool."""
        uploads = iter(self._upload([one for one in leaves(values) if _is_numeric(one)]))
        return mapped(lambda one: next(uploads) if _is_numeric(one) else self._adopt(one, alignment), values)

    def _upload(self, arrays: list[Array]) -> list[Any]:
        """They travel with the slot, and then leave it in one copy on the device."""
        if not arrays:
            return []
        schedule, sizes = self._schedule, np.array([array.nbytes for array in arrays])
        memory, starts = schedule.reserve(sizes)
        staged, uploaded = schedule.slot.take(int(starts[-1] + sizes[-1])), []
        for array, start in zip(arrays, starts.tolist(), strict=True):
            dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            np.ndarray(array.shape, dtype, staged, start)[...] = array
            uploaded.append(array_in(memory, start, array.shape, dtype))
            if array.size and is_wide(dtype) and fits_32_bits(array):  # an empty one has its neighbour's address
                schedule.note_narrow(uploaded[-1])
        copy = (memory.ptr, schedule.slot.send(staged), len(staged), runtime.memcpyDeviceToDevice)
        schedule.call(partial(runtime.memcpyAsync, *copy, schedule.device.compute.ptr))
        return uploaded

    def _adopt(self, value: Any, alignment: int) -> Any:
        """A MapBatch's own array is copied, since CuPy would reuse its memory while the user's stream reads it."""
        if not isinstance(value, cupy.ndarray):
            if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
                raise TypeError(f"on CUDA, a MapBatch must return CuPy or NumPy arrays, not {type(value).__name__}")
            return value
        if self._schedule.holds(value) and value.flags.c_contiguous and value.data.ptr % alignment == 0:
            return value
        out = self._schedule.empty(value.shape, value.dtype)
        self._schedule.call(partial(cupy.copyto, out, value))
        return out

    def _read_back(self, images: Rendered) -> Any:
        self._schedule.run()
        self._meter.count(READ_BACK, len(images))
        return mapped(self.to_host, images)


def leaves(value: Any) -> list[Any]:
    return [leaf for one in value for leaf in leaves(one)] if isinstance(value, list) else [value]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return [mapped(change, one) for one in value] if isinstance(value, list) else change(value)


def _is_numeric(value: Any) -> bool:
    """Bytes, text and times stay on the host."""
    return isinstance(value, np.ndarray) and (value.dtype.char in "?bBhHiIlLqQefdFD" or value.dtype.name == "bfloat16")
