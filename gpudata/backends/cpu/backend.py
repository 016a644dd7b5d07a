"""The CPU back end: chunks of a batch go through read, decode and kernel while they are still in the cache."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Job, Rendered, Rendering
from gpudata.backends.cpu.pool import Pool
from gpudata.backends.cpu.rendering import Renderer
from gpudata.backends.program import Program
from gpudata.datasets.held import HeldPixels
from gpudata.frameworks.arrays import from_numpy
from gpudata.meter import Meter
from gpudata.workers import Workers
from indexers.arena import Array, address_of
from indexers.pixels import Pixels


class CpuBackend(Backend, Job):
    """It does all work at once and keeps nothing for a batch, so it is its own job."""

    name = "cpu"

    def __init__(self, workers: Workers, meter: Meter, spare_batches: int) -> None:
        self._workers, self._meter, self._pool = workers, meter, Pool(spare_batches)

    @contextmanager
    def job(self) -> Iterator[Job]:
        yield self

    def hand_over(self, batch: dict[str, Any], framework: str | None) -> dict[str, Any]:
        return batch if framework is None else {name: from_numpy(array, framework) for name, array in batch.items()}

    def close(self) -> None:
        self._pool.close()

    def render(self, rendering: Rendering) -> Rendered:
        program = Program(rendering)
        out, addresses = self._allocate(rendering, program)
        renderer = Renderer(rendering, program, addresses)
        self._workers.share(
            lambda rows: self._render_rows(rendering.pixels, program, renderer, rows, out), program.chunks()
        )
        return out

    def _allocate(self, rendering: Rendering, program: Program) -> tuple[Rendered, Array]:
        dtype, shapes = rendering.plan.dtype, program.sizes[: 1 if program.is_dense else None].tolist()
        channels = [rendering.plan.channels]
        shapes = [channels + size if rendering.channels_first else size + channels for size in shapes]
        if program.is_dense:
            out = self._pool.empty((len(program.sizes), *shapes[0]), dtype)
            return out, address_of(out) + np.arange(len(out)) * (math.prod(shapes[0]) * dtype.itemsize)
        images = [self._pool.empty(tuple(shape), dtype) for shape in shapes]
        return images, np.array([address_of(image) for image in images])

    def _render_rows(self, pixels: Pixels, program: Program, renderer: Renderer, chunk: slice, out: Rendered) -> None:
        rows, regions = np.arange(chunk.start, chunk.stop), program.regions[chunk]
        with self._workers.scratch() as arena:
            clock = self._meter.clock()
            if renderer.may_read_into and self.until != "read":
                nbytes = pixels.read_into(rows, regions, out[chunk], arena)
                if nbytes is not None:
                    clock.lap("read", nbytes)
                    if self.until is None:
                        renderer.flip(rows)
                        clock.lap("augment")
                    return
            for stored in pixels.read(rows, regions, arena):
                clock.lap("read", stored.nbytes)
                if self.until != "read":
                    views = stored.decode(arena)
                    clock.lap("decode")
                    if self.until is None:
                        renderer.render(views.table, rows[stored.picks], arena)
                        clock.lap("augment")

    def as_pixels(self, images: Rendered, channels_first: bool) -> Pixels:
        return HeldPixels(images, channels_first)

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
