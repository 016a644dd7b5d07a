"""The CPU back end: chunks of a batch go through read, decode and kernel while they are still in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Job, Rendered, Rendering
from gpudata.backends.cpu.direct import crops_and_flips
from gpudata.backends.cpu.pool import Pool
from gpudata.backends.cpu.rendering import Renderer
from gpudata.backends.program import Program, chunks
from gpudata.datasets.held import HeldPixels
from gpudata.runtime.meter import Meter
from gpudata.runtime.tensors import from_numpy
from gpudata.runtime.workers import Workers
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
        if self.until != "read" and (direct := self._read_directly(rendering)) is not None:
            return direct
        program = Program(rendering)
        if program.is_dense:
            out: Rendered = self._empty(rendering, program.sizes[0], len(program.sizes))
            addresses = address_of(out) + np.arange(0, out.nbytes, out.nbytes // len(out))
        else:
            out = [self._empty(rendering, size) for size in program.sizes]
            addresses = np.array([address_of(image) for image in out])
        renderer = Renderer(rendering, program, addresses)
        self._workers.share(
            partial(self._render_rows, rendering.pixels, program, renderer), program.chunks(self._workers.count)
        )
        return out

    def _empty(self, rendering: Rendering, size: Array, *count: int) -> Array:
        plan, (height, width) = rendering.plan, size.tolist()
        shape = (plan.channels, height, width) if rendering.channels_first else (height, width, plan.channels)
        return self._pool.empty((*count, *shape), plan.dtype)

    def _render_rows(self, pixels: Pixels, program: Program, renderer: Renderer, chunk: slice) -> None:
        rows = np.arange(chunk.start, chunk.stop)
        with self._workers.scratch() as arena:
            clock = self._meter.clock()
            for stored in pixels.read(rows, program.regions[chunk], arena):
                clock.lap("read", stored.nbytes)
                if self.until != "read":
                    views = stored.decode(arena)
                    clock.lap("decode")
                    for name, count in views.fallbacks.items():
                        self._meter.count(name, count)
                    if self.until is None:
                        renderer.render(views.table, rows[stored.picks], arena)
                        clock.lap("augment")

    def _read_directly(self, rendering: Rendering) -> Array | None:
        """None where the plan or the format has no such short cut."""
        if (found := crops_and_flips(rendering)) is None:
            return None
        regions, flips = found
        out, declined = self._empty(rendering, regions[0, 2:], len(regions)), []

        def read(chunk: slice) -> None:
            with self._workers.scratch() as arena:
                clock, rows = self._meter.clock(), np.arange(chunk.start, chunk.stop)
                nbytes = rendering.pixels.read_into(rows, regions[chunk], out[chunk], arena, flips[chunk])
            if nbytes is None:
                declined.append(chunk)
            else:
                clock.lap("read", nbytes)

        self._workers.share(read, chunks(len(out), out.nbytes, self._workers.count))
        return None if declined else out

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
