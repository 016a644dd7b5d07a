"""The CUDA back end, and its work on one batch."""

import math
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpudata.backends.base import Backend, Job, Rendered, Rendering
from gpudata.backends.cuda.device import Device, runtime
from gpudata.backends.cuda.fetching import DECODERS, READ_BACK, DevicePixels, Fetcher, dense_rasters, scratch_for
from gpudata.backends.cuda.handover import Consumers, Handover, fits_32_bits, is_wide
from gpudata.backends.cuda.jpeg import jpeg_decoder
from gpudata.backends.cuda.launcher import C_NAMES, Launcher
from gpudata.backends.cuda.memory import ALIGNMENT, Pool, Slot
from gpudata.backends.cuda.schedule import Schedule, array_in
from gpudata.backends.cuda.sources import VALUES_A_THREAD
from gpudata.backends.program import Program
from gpudata.backends.reads import Reads
from gpudata.datasets.columns import HeldPixels, MixedPixels
from gpudata.datasets.stacked import StackedPixels
from gpudata.plans.depth import Taps
from gpudata.plans.plan import Plan, scaling
from gpudata.runtime.meter import Meter
from gpudata.runtime.tensors import leaves, map_nest
from gpudata.runtime.workers import Workers
from indexers.base.arena import Arena, Array
from indexers.base.axes import Axes
from indexers.contract import Pixels

_leaves, _mapped = partial(leaves, into=list), partial(map_nest, into=list)


class CudaJob(Job):
    """The GPU's work on one batch. Its results hold no values until `deliver` queues the copy and the kernels.

    Use it with the compute stream as the current one. That also orders what a MapBatch does.
    """

    def __init__(self, schedule: Schedule, fetcher: Fetcher, meter: Meter, until: str | None) -> None:
        self._schedule, self._fetcher, self._meter, self._until = schedule, fetcher, meter, until

    def arena_for_pictures(self, otherwise: Arena) -> Arena:
        return self._schedule.slot.inbox if self._fetcher.decodes("jpeg") else otherwise

    def render_together(self, renderings: Sequence[Rendering]) -> list[Rendered]:
        programs = [Program(rendering) for rendering in renderings]
        reads = Reads([rendering.pixels for rendering in renderings], [program.regions for program in programs])
        fetched = self._fetch(reads)
        dealt = reads.dealt(fetched, np.arange(len(fetched)))
        return [self._launch(renderings[number], programs[number], rasters) for number, rasters, _ in dealt]

    def _fetch(self, reads: Reads) -> Array:
        """The rasters of the reads, on the device. A stack's parts go one by one, so that the GPU decodes them."""
        pixels, regions, rows = reads.pixels, reads.regions, np.arange(len(reads.regions))
        while isinstance(pixels, MixedPixels) and len(pixels.columns) == 1:
            rows, pixels = pixels.places[rows], pixels.columns[0]
        if not isinstance(pixels, StackedPixels):
            return self._fetcher.fetch(reads.pixels, regions, reads.chunks(self._fetcher.workers.count))
        channel_bytes = regions[:, 2] * regions[:, 3] * pixels.dtype.itemsize
        addresses = targets = scratch_for(self._schedule, channel_bytes * pixels.channels)
        for part in pixels.parts:
            plan = Plan(pixels.sizes[rows], part.channels, pixels.dtype)
            plan.move(scaling(1, regions[:, :2], len(rows)), regions[:, 2:])
            own = Reads([MixedPixels([part], rows, reads.pixels.depths)], [regions])
            ((_, rasters, _),) = own.dealt(self._fetch(own), np.arange(len(own.regions)))
            rendering = Rendering(MixedPixels([part], rows), plan, True, True)
            if self._until is None:
                Launcher(self._schedule, rendering, Program(rendering)).render(rasters, targets)
            targets = targets + channel_bytes * part.channels
        return dense_rasters(addresses, regions[:, 2:], pixels.channels, channels_first=True)

    def _launch(self, rendering: Rendering, program: Program, rasters: Array) -> Rendered:
        out, starts = self._allocate(rendering.shapes, rendering.plan.dtype, len(rendering.plan.sizes))
        if self._until == "read":
            self._schedule.slot.withhold()
        elif self._until is None:
            Launcher(self._schedule, rendering, program).render(rasters, program.addresses(starts))
        return out

    def as_pixels(self, images: Rendered, axes: Axes) -> Pixels:
        if all(isinstance(one, np.ndarray) for one in _leaves(images)):
            return HeldPixels(images, axes)
        return DevicePixels(self._own(images), axes, self._read_back)

    def stack(self, frames: Sequence[Rendered]) -> Rendered:
        """One array over the frames, which lie one after another already."""
        return cupy.ndarray((len(frames), *frames[0].shape), frames[0].dtype, frames[0].data)

    def weigh_planes(self, volumes: Rendered, taps: Taps, frames: int) -> Rendered:
        volumes, send = list(self._own(volumes)), self._schedule.slot.send
        shapes, dtype = np.array([volume.shape for volume in volumes]), volumes[0].dtype
        depths, shapes[:, 1] = shapes[:, 1].copy(), taps.depths
        out, addresses = self._allocate(shapes, dtype, len(shapes) // frames)
        sources = [volume.data.ptr for volume in volumes]
        table = np.column_stack((sources, addresses, depths, taps.depths, shapes[:, 2] * shapes[:, 3]))
        args = (send(table), len(table), int(shapes[0, 0]), send(taps.firsts), send(taps.weights))
        threads = int(shapes.prod(axis=1).max()) // VALUES_A_THREAD + 1
        self._schedule.launch(f"weigh_planes<{C_NAMES[dtype]}>", threads, len(table), *args, *taps.weights.shape[1:])
        return out

    def padded(self, stacks: Sequence[Rendered], shape: tuple[int, ...]) -> Rendered:
        schedule = self._schedule
        out = schedule.empty(shape, stacks[0].dtype)
        schedule.call(partial(runtime.memsetAsync, out.data.ptr, 0, out.nbytes, schedule.device.compute.ptr))
        for row, stack in enumerate(stacks):
            if len(stack):
                schedule.call(partial(cupy.copyto, out[row, : len(stack)], stack))
        return out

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

    def _allocate(self, shapes: Array, dtype: np.dtype[Any], samples: int) -> tuple[Rendered, Array]:
        """Memory for images of these shapes, and the address of each."""
        nbytes = shapes.prod(axis=1) * dtype.itemsize
        if not np.count_nonzero(shapes != shapes[0]):
            out = self._schedule.empty((len(shapes), *shapes[0].tolist()), dtype)
            return out, out.data.ptr + nbytes.cumsum() - nbytes
        by_sample = nbytes.reshape(samples, -1)  # a sample's frames, which `stack` wants without gaps
        memory, starts = self._schedule.reserve(by_sample.sum(axis=1))
        starts = (starts[:, np.newaxis] + by_sample.cumsum(axis=1) - by_sample).ravel()
        images = [array_in(memory, *place, dtype) for place in zip(starts.tolist(), shapes.tolist(), strict=True)]
        return images, memory.ptr + starts

    def _mix(self, kernel: str, images: Rendered, *args: float) -> Rendered:
        images, out = self._own(images), self._schedule.empty(images.shape, images.dtype)
        threads = math.prod(out.shape[1:]) // VALUES_A_THREAD + 1
        self._schedule.launch(kernel, threads, len(out), images.data.ptr, out.data.ptr, len(out), *args)
        return out

    def _own(self, values: Any, alignment: int = 1) -> Any:
        """The same values, with each array of numbers among them as a contiguous array in the pool."""
        uploads = iter(self._upload([one for one in _leaves(values) if _is_numeric(one)]))
        return _mapped(lambda one: next(uploads) if _is_numeric(one) else self._adopt(one, alignment), values)

    def _upload(self, arrays: list[Array]) -> list[Any]:
        """The arrays on the device. They travel with the slot, and then leave it in one copy on the device."""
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
        """A CuPy array as one in the pool. CuPy would reuse a MapBatch's own memory while the user still reads it."""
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
        return _mapped(self.to_host, images)


def _is_numeric(value: Any) -> bool:
    """Whether it is an array for the device. Bytes, text and times stay on the host."""
    return isinstance(value, np.ndarray) and (value.dtype.char in "?bBhHiIlLqQefdFD" or value.dtype.name == "bfloat16")


class CudaBackend(Backend):
    """One GPU for one loader, with a ring of slots for what goes in and a pool of blocks for the batches.

    Make it in a thread whose current device is `index`. `jpeg_decoder` lists what `decode` may be.
    """

    def __init__(self, index: int, decode: str, workers: Workers, meter: Meter, prefetch: int) -> None:
        self.name, self._device, self._workers, self._meter = f"cuda:{index}", Device(index), workers, meter
        self._pool, self._closed = Pool(self._device), False
        self._consumers = Consumers(self._device)
        # One more than can be filled at once, so that a thread need not wait for its last copy.
        self._slots = [Slot(self._device, meter) for _ in range(min(prefetch, workers.count) + 1)]
        self._ring: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._ring.put(slot)
        self._decoders = DECODERS | {"jpeg": jpeg_decoder(decode, self._device, meter, workers.count)}

    @contextmanager
    def job(self) -> Iterator[Job]:
        with self._device.current(), self._next_slot() as slot, self._device.compute:
            schedule = Schedule(self._device, slot, self._pool)
            fetcher = Fetcher(schedule, self._workers, self._meter, self._decoders, decodes=self.until != "read")
            try:
                yield CudaJob(schedule, fetcher, self._meter, self.until)
            finally:
                schedule.end()

    def hand_over(self, batch: dict[str, Any], framework: str | None) -> dict[str, Any]:
        with self._device.current():
            self._pool.recycle()
            handover = Handover(self._pool, framework, self._consumers)
            return {name: _mapped(handover, value) for name, value in batch.items()}

    def synchronize(self) -> None:
        with self._device.current():
            for slot in self._slots:
                slot.settle()

    def memory(self) -> dict[str, int]:
        return self._device.memory()

    def copy_in(self, nbytes: int) -> None:
        with self._device.current(), self._next_slot() as slot, self._device.launching:
            slot.take(nbytes)
            slot.upload()

    def close(self) -> None:
        """Free what is idle. A thread that is still at work frees its slot when it ends."""
        self._closed = True
        with self._device.current():
            self._free_idle_slots()
            self._pool.close()
            self._consumers.close()
            self._decoders = DECODERS

    @contextmanager
    def _next_slot(self) -> Iterator[Slot]:
        slot = self._ring.get()
        try:
            if self._closed:
                raise CancelledError
            slot.reset()
            yield slot
        finally:
            self._ring.put(slot)
            if self._closed:
                self._free_idle_slots()

    def _free_idle_slots(self) -> None:
        idle = []
        with suppress(queue.Empty):
            while True:
                idle.append(self._ring.get_nowait())
        for slot in idle:
            slot.free()
            self._ring.put(slot)
