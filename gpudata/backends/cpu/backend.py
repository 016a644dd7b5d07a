"""The CPU back end: chunks of a batch go through read, decode and kernel while they are still in the cache."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Job, Rendered, Rendering
from gpudata.backends.cpu.depth import weigh_planes
from gpudata.backends.cpu.kernels import render_upright
from gpudata.backends.cpu.renderer import Renderer
from gpudata.backends.program import Program, chunks
from gpudata.backends.reads import Reads
from gpudata.datasets.columns import HeldPixels
from gpudata.plans.depth import Taps
from gpudata.runtime.meter import Meter
from gpudata.runtime.tensors import from_numpy
from gpudata.runtime.workers import Workers
from indexers.base.arena import Array, Bytes, address_of, aligned_bytes, mapped_bytes
from indexers.base.axes import Axes
from indexers.base.background import Compilation
from indexers.base.jit import brief
from indexers.contract import Pixels

_SMALLEST_POOLED = 1 << 16  # malloc reuses smaller blocks by itself


class CpuBackend(Backend, Job):
    """Renders on the loader's threads. It does all work at once and keeps nothing, so it is its own job."""

    name = "cpu"

    def __init__(self, workers: Workers, meter: Meter, spare_batches: int) -> None:
        self._workers, self._meter, self._pool = workers, meter, _Blocks(spare_batches)

    def expect_pictures(self) -> None:
        """On the first run ever, have another process compile the resampler while this one compiles the readers."""
        Compilation(render_upright, f"import {Renderer.__module__} as own; own.compile_resampler()").is_under_way()

    @contextmanager
    def job(self) -> Iterator[Job]:
        yield self

    def hand_over(self, batch: dict[str, Any], framework: str | None) -> dict[str, Any]:
        return batch if framework is None else {name: from_numpy(array, framework) for name, array in batch.items()}

    def close(self) -> None:
        self._pool.close()

    def render_together(self, renderings: Sequence[Rendering]) -> list[Rendered]:
        outs: list[Rendered] = [None if self.until == "read" else self._read_directly(one) for one in renderings]
        columns, regions, renderers = [], [], []
        for number, rendering in enumerate(renderings):
            if outs[number] is None:
                program = Program(rendering)
                outs[number], starts = self._allocate(rendering.shapes, rendering.plan.dtype)
                columns.append(rendering.pixels)
                regions.append(program.regions)
                renderers.append(Renderer(rendering, program, program.addresses(starts)))
        if renderers:
            reads = Reads(columns, regions)
            self._workers.share(partial(self._render_rows, reads, renderers), reads.chunks(self._workers.count))
        return outs

    def _allocate(self, shapes: Array, dtype: np.dtype[Any]) -> tuple[Rendered, Array]:
        """Memory for images of these shapes, and the address of each."""
        if not np.count_nonzero(shapes != shapes[0]):
            out = self._pool.empty((len(shapes), *shapes[0].tolist()), dtype)
            return out, address_of(out) + np.arange(0, out.nbytes, out.nbytes // len(out))
        images = [self._pool.empty(tuple(shape), dtype) for shape in shapes.tolist()]
        return images, np.array([address_of(image) for image in images])

    def _render_rows(self, reads: Reads, renderers: Sequence[Renderer], chunk: slice) -> None:
        rows = np.arange(chunk.start, chunk.stop)
        with self._workers.scratch() as arena:
            clock = self._meter.clock()
            for stored in reads.pixels.read(rows, reads.regions[chunk], arena):
                clock.lap("read", stored.nbytes)
                if self.until != "read":
                    rasters = stored.decode(arena)
                    clock.lap("decode")
                    for name, count in rasters.fallbacks.items():
                        self._meter.count(name, count)
                    if self.until is None:
                        for number, table, own_rows in reads.dealt(rasters.table, rows[stored.picks]):
                            renderers[number].render(table, own_rows, arena)
                        clock.lap("augment")

    def _read_directly(self, rendering: Rendering) -> Array | None:
        """The result of plain crops and flips, read by the format straight into the batch. None if it cannot."""
        if (found := _crops_and_flips(rendering)) is None:
            return None
        regions, flips = found
        rendering.pixels.check_limits(regions)
        images = self._pool.empty((len(rendering.shapes), *rendering.shapes[0].tolist()), rendering.plan.dtype)
        out, declined = images.reshape(len(regions), -1, *regions[0, 2:].tolist()), []

        def read(chunk: slice) -> None:
            with self._workers.scratch() as arena:
                clock, rows = self._meter.clock(), np.arange(chunk.start, chunk.stop)
                nbytes = rendering.pixels.read_into(rows, regions[chunk], out[chunk], arena, flips[chunk])
            if nbytes is None:
                declined.append(chunk)
            else:
                clock.lap("read", nbytes)

        self._workers.share(read, chunks(len(out), out.nbytes, self._workers.count))
        return None if declined else images

    def as_pixels(self, images: Rendered, axes: Axes) -> Pixels:
        return HeldPixels(images, axes)

    def weigh_planes(self, volumes: Rendered, taps: Taps, frames: int) -> Rendered:
        shapes = np.array([volume.shape for volume in volumes])
        shapes[:, 1] = taps.depths
        out = self._allocate(shapes, volumes[0].dtype)[0]

        def weigh(number: int) -> None:
            clock = self._meter.clock()
            source, target = (one.reshape(*one.shape[:2], -1) for one in (volumes[number], out[number]))
            weigh_planes(source, taps.firsts[number], taps.weights[number], target)
            clock.lap("augment")

        self._workers.share(weigh, range(len(shapes)))
        return out

    def blend(self, images: Rendered, shift: int, share: float) -> Rendered:
        out, spare = self._pool.empty(images.shape, images.dtype), np.empty_like(images[0])
        for row in range(len(images)):  # a row at a time stays in the cache
            np.multiply(images[row], share, out=out[row])
            out[row] += np.multiply(images[row - shift], 1 - share, out=spare)
        return out

    def paste(self, images: Rendered, shift: int, window: tuple[slice, ...]) -> Rendered:
        out = self._pool.empty(images.shape, images.dtype)
        out[...] = images
        out[(slice(None), *window)] = np.roll(images[(slice(None), *window)], shift, axis=0)
        return out

    def deliver(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)


def _crops_and_flips(rendering: Rendering) -> tuple[Array, Array] | None:
    """Each row's region, and whether it is flipped along (y, x). None where the plan asks for more than that."""
    pixels, plan = rendering.pixels, rendering.plan
    planar = rendering.stored_channels_first and rendering.channels_first and plan.depths is None
    if not (planar or pixels.channels == 1) or not rendering.only_copies:
        return None
    if plan.depths is not None and np.count_nonzero(plan.depths != plan.depths[0]):
        return None
    regions, flips = np.empty((len(pixels.sizes), 4), np.int64), np.empty((len(pixels.sizes), 2), bool)
    fits = _read_matrices(plan.steps[0].matrix.reshape(-1, 3, 3), np.ascontiguousarray(plan.sizes), regions, flips)
    return (regions, flips) if fits else None


@brief
def _read_matrices(matrices: Array, sizes: Array, regions: Array, flips: Array) -> bool:
    """Fill in `regions` and `flips` from plain matrices. It gives False if one turns, or if sizes differ."""
    for row in range(len(regions)):
        matrix, size = matrices[row * len(matrices) // len(regions)], sizes[row * len(sizes) // len(regions)]
        for axis in range(2):
            if matrix[axis, axis] == 0 or size[axis] != sizes[0, axis]:
                return False
            flips[row, axis] = matrix[axis, axis] < 0
            regions[row, axis], regions[row, axis + 2] = matrix[axis, 2] - size[axis] * flips[row, axis], size[axis]
    return True


class _Blocks:
    """Memory for batches, which is reused once the user has let go of every view of it.

    It grows while the user holds all of it, and keeps at most `spare` idle blocks of each size.
    """

    def __init__(self, spare: int) -> None:
        self._idle: dict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=spare))
        self._most_rows: dict[tuple[int, ...], int] = {}  # of the batches with each shape of image

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_POOLED:
            return aligned_bytes(nbytes).view(dtype).reshape(shape)
        room = nbytes
        if len(shape) >= 4:  # an epoch's short last batch takes a full one's block, and needs none of its own
            rows = self._most_rows[shape[1:]] = max(shape[0], self._most_rows.get(shape[1:], 0))
            room = nbytes // shape[0] * rows
        size = 1 << (room - 1).bit_length()  # pages that are never written cost nothing
        idle = self._idle[size]
        try:
            block = idle.pop()
        except IndexError:
            block = mapped_bytes(size)
        # NumPy makes `lease` the base of all its views, since its own base is no array.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, _give_back, weakref.ref(idle), block).atexit = False
        return lease.view(dtype).reshape(shape)

    def close(self) -> None:
        self._idle.clear()


def _give_back(idle: "weakref.ref[deque[Bytes]]", block: Bytes) -> None:
    if (blocks := idle()) is not None:
        blocks.append(block)
