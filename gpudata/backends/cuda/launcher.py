"""The choice of CUDA kernels for one pass over an image field.

A plan of one stage is one launch for the whole batch, however much its images' sizes differ. Otherwise the images go
through their stages side by side, by way of scratch memory.
"""

from typing import Any, NamedTuple

import numpy as np

from gpudata.backends.base import Rendering
from gpudata.backends.cpu.conversion import DTYPE_NAMES
from gpudata.backends.cuda.fetching import dense_rasters, scratch_for
from gpudata.backends.cuda.schedule import Schedule
from gpudata.backends.cuda.sources import LANES, SUMS, THREADS, TILE_HEIGHT, TILE_WIDTH
from gpudata.backends.program import Program
from gpudata.backends.stages import Stages
from gpudata.plans.steps import LEVELS
from indexers.base.arena import Array

C_NAMES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
_FILTERED = {
    np.dtype(np.uint8): "u8, float, float",
    np.dtype(np.float32): "float, float, double",
    np.dtype(np.float64): "double, double, double",
}
_REGION, _AREA = slice(4, 8), slice(8, 12)  # within the kernels' `Image`


class _Format(NamedTuple):
    """What the images that a launch reads or writes are made of."""

    dtype: np.dtype[Any]
    channels: int

    @property
    def numbers(self) -> tuple[int, int, int]:
        return DTYPE_NAMES.index(self.dtype.name), self.dtype.itemsize, self.channels


class Launcher:
    """Queues the kernels of a pass. One launch takes all images whose stage at the same depth is of the same kind."""

    def __init__(self, schedule: Schedule, rendering: Rendering, program: Program) -> None:
        pixels, plan = rendering.pixels, rendering.plan
        self._schedule, self._rendering, self._program = schedule, rendering, program
        self._source, self._out = _Format(pixels.dtype, pixels.channels), _Format(plan.dtype, plan.channels)
        self._scratch = _Format(program.working_dtype, plan.working_channels)
        self._real = C_NAMES[program.working_dtype]
        program.place_levels(schedule.slot.send)
        self._table, self._columns = schedule.slot.send(program.table), program.table.shape[2]

    def render(self, rasters: Array, addresses: Array) -> None:
        rendering, program, plan = self._rendering, self._program, self._rendering.plan
        weighs = plan.resampler is not None
        if plan.has_seals or plan.resampler or (weighs and self._source.dtype not in _FILTERED):
            self._render_stages(Stages(program), rasters, addresses)
            return
        images = self._images(rasters, addresses, program)  # one stage is the commonest, and needs no sorting
        if rendering.only_copies:
            args = (self._out.channels, int(rendering.channels_first))
            self._launch(f"copy<u{8 * self._out.dtype.itemsize}>", images, self._out.channels, *args)
        else:
            self._run_steps(images, self._source, weighs, is_last=True)

    def _render_stages(self, stages: Stages, rasters: Array, addresses: Array) -> None:
        skipped = stages.is_idle & (self._source.dtype in _FILTERED)
        on_source = (stages.depths == 0) | np.roll(skipped, 1)
        sources, targets = rasters[stages.rows], addresses[stages.rows]
        if (kept := np.flatnonzero(~stages.is_last & ~skipped)).size:
            targets[kept] = self._room_for(stages.areas[kept])
            sources[kept + 1] = dense_rasters(targets[kept], stages.areas[kept, 2:], self._scratch.channels, True)
        images, kinds = self._images(sources, targets, stages), 4 * on_source + 2 * stages.weighs + stages.is_last
        for depth in range(stages.depths.max() + 1):
            here = (stages.depths == depth) & ~skipped
            for chosen, look in ((here & stages.smooths, self._smooth), (here & stages.measures, self._measure)):
                if chosen.any():
                    look(images[chosen])
            for kind in np.unique(kinds[here]).tolist():
                source = self._source if kind & 4 else self._scratch
                self._run_steps(images[here & (kinds == kind)], source, weighs=bool(kind & 2), is_last=bool(kind & 1))

    def _images(self, sources: Array, targets: Array, of: Program | Stages) -> Array:
        """The kernels' `Image` of each row of a program, or of each stage."""
        starts, stops = of.spans.T
        steps = self._table + 8 * self._columns * starts
        return np.column_stack((sources, of.regions, of.areas, targets, of.channel_strides, steps, stops - starts))

    def _run_steps(self, images: Array, source: _Format, weighs: bool, is_last: bool) -> None:
        sampler = f"Filtered<{_FILTERED[source.dtype]}>" if weighs else f"Exact<{self._real}>"
        out, channels_first = (self._out, self._rendering.channels_first) if is_last else (self._scratch, True)
        args = (self._columns, *source.numbers, self._scratch.channels, *out.numbers, int(channels_first))
        self._launch(f"render<{sampler}>", images, self._scratch.channels, *args)

    def _smooth(self, images: Array) -> None:
        slot, channels, regions = self._schedule.slot, self._scratch.channels, images[:, _REGION]
        args = (slot.send(images), len(images), slot.send(self._room_for(regions)), channels)
        pixels = int(regions[:, 2:].prod(axis=1).max())
        for down in (0, 1):
            self._schedule.launch(f"smooth<{self._real}>", pixels, len(images), *args, down)

    def _measure(self, images: Array) -> None:
        slot, count, channels = self._schedule.slot, len(images), self._scratch.channels
        levels = slot.send(np.zeros((count, channels, LEVELS), np.int32))
        args = (slot.send(images), count, channels, slot.scratch(16 * SUMS * channels * count), levels)
        self._schedule.launch(f"measure<{self._real}>", SUMS, count, *args)
        self._schedule.launch(f"settle<{self._real}>", count, 1, *args, self._columns)

    def _room_for(self, boxes: Array) -> Array:
        pixel_bytes = self._scratch.channels * self._scratch.dtype.itemsize
        return scratch_for(self._schedule, boxes[:, 2] * boxes[:, 3] * pixel_bytes)

    def _launch(self, name: str, images: Array, channels: int, *args: int) -> None:
        sizes = images[:, _AREA][:, 2:]
        tiles = int((-(-sizes // (TILE_HEIGHT, TILE_WIDTH))).prod(axis=1).max()) * -(-channels // LANES)
        self._schedule.launch(name, tiles * THREADS, len(images), self._schedule.slot.send(images), len(images), *args)
